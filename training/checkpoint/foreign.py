"""Finds the weights in another program's checkpoint, and gives them their usual names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from imagenet18.errors import UsageError
from imagenet18.text import warn
from training.checkpoint.settings import read_settings
from training.data.names import some

# If a file has several state dicts, the first of these is read.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_DEPTH = 3
_BLUR = ".blur_filter"
# From the names of Hugging Face Transformers to torchvision's for a ResNet, and timm's for a ViT.
_RENAMES: dict[str, dict[str, Any]] = {
    "resnet.embedder.embedder.convolution.weight": {
        r"resnet\.embedder\.embedder\.convolution": "conv1",
        r"resnet\.embedder\.embedder\.normalization": "bn1",
        r"resnet\.encoder\.stages\.(\d)\.layers": lambda m: f"layer{int(m[1]) + 1}",
        r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
        r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
        r"classifier\.1": "fc",
    },
    "vit.embeddings.cls_token": {
        r"vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
        r"vit\.embeddings\.position_embeddings": "pos_embed",
        r"vit\.(embeddings\.)?": "",
        r"encoder\.layer": "blocks",
        r"attention\.attention": "attn",
        r"attention\.output\.dense": "attn.proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
        r"layernorm_before": "norm1",
        r"layernorm_after": "norm2",
        r"layernorm": "norm",
        r"classifier": "head",
    },
}


def read_foreign(content: dict[Any, Any], origin: str) -> dict[str, Any]:
    """Returns the weights and the settings, under a checkpoint's keys."""
    weights = {
        name.replace("_orig_mod.", ""): tensor  # torch.compile's, on any submodule
        for name, tensor in _find_state_dict(content, origin).items()
    }
    found: dict[str, Any] = {"model": _from_transformers(_without_blur(weights))}
    if any(name.endswith(_BLUR) for name in weights):
        found["blurpool"] = True
    return found | read_settings(content, origin)


def _find_state_dict(content: dict[Any, Any], origin: str) -> dict[str, Tensor]:
    found = dict(_state_dicts(content, ()))
    if not found:
        held = some(f"{key} ({type(value).__name__})" for key, value in content.items())
        raise UsageError(
            f"{origin} holds no model's weights, only: {held or 'an empty dict'}",
            "give the file that has the model's state_dict",
        )
    plain = [path for path in found if "ema" not in "/".join(path).lower()] or list(found)
    usual = [path for name in _WRAPPERS for path in plain if path[-1:] == (name,)]
    usual = plain if len(plain) == 1 else usual
    if len(found) > 1:
        places = some("/".join(path) or "the top level" for path in found)
        if not usual:
            problem = f"{origin} holds several sets of weights, under: {places}"
            raise UsageError(problem, "save the one that you mean, alone or as `state_dict`")
        usual.sort(key=len)
        warn(f"Warning: {origin} has weights under {places}; {'/'.join(usual[0])} is read")
    return found[usual[0]]


def _state_dicts(
    content: Mapping[Any, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """Yields each dict that holds a layer's matrix, with the keys that lead to it."""
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    if any(
        ("." in name or name == "weight") and tensor.ndim > 1 for name, tensor in tensors.items()
    ):
        yield path, tensors
    for key, value in content.items() if len(path) < _DEPTH else ():
        if isinstance(value, Mapping):
            yield from _state_dicts(value, (*path, str(key)))


def _without_blur(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Unwraps FFCV's strided convolutions. `--blurpool` has the same filter."""
    blurred = [name.removesuffix(_BLUR) for name in weights if name.endswith(_BLUR)]
    plain = {f"{at}.conv.{kind}": f"{at}.{kind}" for at in blurred for kind in ("weight", "bias")}
    return {plain.get(k, k): tensor for k, tensor in weights.items() if not k.endswith(_BLUR)}


def _from_transformers(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renames = next((table for mark, table in _RENAMES.items() if mark in weights), None)
    if not renames:
        return weights
    for pattern, new in renames.items():
        weights = {re.sub(pattern, new, name): tensor for name, tensor in weights.items()}
    for query in [name for name in weights if ".attn.query." in name]:
        parts = [weights.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        weights[query.replace("query", "qkv")] = torch.cat(parts)
    return weights
