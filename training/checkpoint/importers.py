"""Reads another program's checkpoint: its weights under their usual names, and its settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from imagenet18.errors import UsageError
from imagenet18.text import warn
from training.data.names import is_imagenet, some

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

# Where training scripts, Lightning and OpenMMLab keep their settings.
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "dataset_meta")
_SECTION_DEPTH = 2
_CLASS_KEYS = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id", "classes", "CLASSES"),
    *("class_names", "label_names", "labels", "names", "categories"),
)
_SIZES = range(16, 500)  # a larger input_size may count a head's features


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
    if len(path) < _DEPTH:
        for key, value in content.items():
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


def read_settings(content: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """Returns any class names, normalisation, blur and image size, and `hints`: model names."""
    sections = list(_sections(content, 0))

    def values(*keys: str) -> list[Any]:
        return [each[key] for each in sections for key in keys if each.get(key) is not None]

    found: dict[str, Any] = {"hints": [n for n in values("model", "arch") if isinstance(n, str)]}
    means, stds = values("mean"), values("std")
    if means and stds:
        mean, std = _per_channel(means[0]), _per_channel(stds[0])
        if mean and std and min(std) > 0:
            found |= {"mean": mean, "std": std}
        else:
            warn(f"Warning: the mean and std in {origin} are not used: each needs 3 values, 0 to 1")
    if any(value is True for value in values("blurpool")):
        found["blurpool"] = True
    sizes = values("img_size", "image_size", "input_size")
    if size := next((n for n in sizes if isinstance(n, int) and n in _SIZES), None):
        found["input_size"] = size
    classes = next(filter(None, map(_class_names, values(*_CLASS_KEYS))), None)
    if classes and not is_imagenet(classes):
        found["class_names"] = classes
    return found


def _sections(content: Mapping[Any, Any], depth: int) -> Iterator[Mapping[Any, Any]]:
    yield content
    for value in map(content.get, _SECTIONS if depth < _SECTION_DEPTH else ()):
        section = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        yield from _sections(section, depth + 1) if section else ()


def _class_names(given: Any) -> list[str] | None:
    """Returns the outputs' names, from a list, or from a dict to or from their numbers."""
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping):
        return None
    numbers = [str(number) for number in range(len(given))]  # as text, since JSON's keys are
    for pairs in (given.items(), [(value, key) for key, value in given.items()]):
        by_number = {str(number): name for number, name in pairs if isinstance(name, str)}
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    return None


def _per_channel(given: Any) -> tuple[float, ...] | None:
    values = given.flatten().tolist() if isinstance(given, Tensor) else given
    three = isinstance(values, list | tuple) and len(values) == 3
    if three and all(isinstance(each, int | float) and 0 <= each <= 1 for each in values):
        return tuple(round(float(each), 7) for each in values)  # 0.485 as fp32 is 0.48500001
    return None
