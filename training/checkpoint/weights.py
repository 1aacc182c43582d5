"""Reads a model's weights, with all that is known about them, from a file or from the Hub."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from imagenet18.errors import UsageError
from imagenet18.formats.files import decode
from imagenet18.formats.job import BEST_FIRST
from imagenet18.paths import is_model_name
from imagenet18.recipe.architectures import is_users
from imagenet18.text import warn
from training.checkpoint import files, hub
from training.checkpoint.matching import (
    Match,
    head_names,
    identify,
    match,
    outline,
    shape_problem,
    with_renamed_head,
)
from training.data.names import some
from training.devices.base import MEAN, STD
from training.distributed.world import World
from training.models import build_model

EXPORT_FORMAT, EXPORT_VERSION = "imagenet18-export", 1
_USUAL_SIZE = 224
# The image sizes of the models that torchvision publishes with transform_input. That rescales
# the input to -1..1, and a state dict does not show it.
_TRANSFORM_INPUT_SIZES = {"googlenet": 224, "inception_v3": 299}

_HEAD_STD = 0.01


@dataclass(frozen=True)
class Weights:
    origin: str
    tensors: dict[str, Tensor]  # under the model's own names
    arch: str
    blurpool: bool
    outputs: int | None  # None if there is no head
    classes: list[str] | None  # None if the outputs are unnamed
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int
    validation: dict[str, Any] | None  # the protocol, if it was trained here
    epochs: int | None

    @property
    def about(self) -> dict[str, Any]:
        """What a run that starts from these weights takes from them."""
        own = {key: getattr(self, key) for key in ("arch", "blurpool", "mean", "std", "size")}
        matrices = [tensor.float() for tensor in self.tensors.values() if tensor.ndim > 1]
        smaller = self.size // 2
        return own | {
            "rms": median(matrix.square().mean().sqrt().item() for matrix in matrices),
            "batch_norm": any(name.endswith("running_mean") for name in self.tensors),
            "fixed_size": bool(shape_problem(outline(self.arch, 2), smaller, smaller)),
        }


def read_weights(source: str, arch: str | None = None, needs_head: bool = True) -> Weights:
    """Reads a file, a model's folder, or a name on the Hub.

    The user's code is imported only if `arch` names it, never because a file does.
    """
    path = _locate(source)
    saved = files.decode_checkpoint(files.read_file(str(path)), source)
    if "arch" not in saved:
        saved |= read_description(path)
    if is_users(saved.get("arch", "")) and not is_users(arch or ""):
        raise UsageError(
            f"{source} names a model in code, {saved['arch']}, which is not imported unasked",
            "if you trust that code, give --code DIR --arch MODULE:FUNCTION",
        )
    found = match_saved(saved, arch or saved.get("arch"), source, needs_head)
    if broken := _not_finite(found):
        raise UsageError(f"{source} has values that are not finite, in {some(broken, 3)}")
    usual = {} if "arch" in saved else _usual_input(found.arch)
    if found.arch in _TRANSFORM_INPUT_SIZES and not saved.get("mean"):
        warn(
            f"Warning: {source} is given a mean and std of 0.5, as torchvision's own {found.arch} "
            "needs. If it was trained without transform_input, save `mean` and `std` in the file"
        )
    validation, classes = saved.get("validation"), saved.get("classes") or saved.get("class_names")
    if classes and found.outputs and len(classes) != found.outputs:
        counts = f"{len(classes):,} class names for {found.outputs:,} outputs"
        warn(f"Warning: {source} has {counts}, so the names are not used")
    size = saved.get("input_size") or usual.get("input_size", [_USUAL_SIZE])[-1]
    return Weights(
        origin=source,
        tensors=found.tensors,
        arch=found.arch,
        blurpool=saved.get("blurpool", False),
        outputs=found.outputs,
        classes=classes if classes and len(classes) == found.outputs else None,
        mean=tuple(saved.get("mean") or usual.get("mean", MEAN)),
        std=tuple(saved.get("std") or usual.get("std", STD)),
        size=validation["size"] if validation else size,
        validation=validation,
        epochs=saved.get("position", {}).get("epoch", saved.get("epochs_trained")),
    )


def _not_finite(found: Match) -> list[str]:
    """Returns the parameters and batch-norm statistics that hold a NaN or an infinity."""
    suspect = [name for name, t in found.tensors.items() if not t.float().isfinite().all()]
    if not suspect:
        return []
    # As in training, other buffers are not checked: an attention mask holds -inf on purpose.
    buffers = dict(outline(found.arch, 2).named_buffers(remove_duplicate=False))
    statistics = ("running_mean", "running_var")
    return [name for name in suspect if name not in buffers or name.endswith(statistics)]


def _usual_input(arch: str) -> Mapping[str, Any]:
    """Returns the input that a model's published weights take, if it is known."""
    if arch in _TRANSFORM_INPUT_SIZES:
        return {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": [_TRANSFORM_INPUT_SIZES[arch]]}
    return getattr(outline(arch, 2), "pretrained_cfg", {})


def match_saved(saved: Mapping[str, Any], arch: str | None, origin: str, needs_head: bool) -> Match:
    """Matches a checkpoint's weights to `arch`, or to whichever model they fit."""
    tensors = saved["model"]
    if arch and arch == saved.get("arch") and "validation" in saved and "classes" in saved:  # ours
        return Match(arch, tensors, len(saved["classes"]), [])
    found = match(tensors, arch, origin) if arch else identify(tensors, saved["hints"], origin)
    if needs_head and not found.outputs and (renamed := with_renamed_head(found, tensors)):
        warn(f"Warning: {some(found.unused)} of {origin} are taken for the head of {found.arch}")
        found = renamed
    if needs_head and not found.outputs:
        rest = f"; beside the rest of that model it holds {some(found.unused)}"
        raise UsageError(
            f"{origin} lacks the head of {found.arch}{rest if found.unused else ''}",
            "--pretrained can put a new head on it; for a head of your own, give --code and --arch",
        )
    if found.unused:
        read = f"the model under {found.prefix!r} is read, and " if found.prefix else ""
        warn(f"Warning: {read}these tensors of {origin} are not used: {some(found.unused)}")
    return found


def load_model(weights: Weights) -> nn.Module:
    model = build_model(weights.arch, weights.outputs or 0, blurpool=weights.blurpool)
    load_weights(model, weights.tensors, weights.origin, weights.arch)
    return model.eval()


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], origin: str, arch: str) -> None:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UsageError(f"{origin} does not fit {arch}: {detail}") from error


def read_description(weights: Path) -> dict[str, Any]:
    """Returns what the files beside the weights say of them."""
    return read_sidecar(weights) or hub.read_config(weights)


def settings_beside(weights: Path) -> dict[str, Any]:
    """Returns the class names, blur and normalisation from the JSON beside the weights."""
    about = read_description(weights)
    about["class_names"] = about.get("classes")
    return {key: about[key] for key in ("class_names", "blurpool", "mean", "std") if about.get(key)}


def sidecar_of(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.json")


def read_sidecar(weights: Path) -> dict[str, Any]:
    """Reads the JSON file beside an export, under a checkpoint's keys."""
    path = sidecar_of(weights)
    raw = path.read_bytes() if path.is_file() else b""
    if EXPORT_FORMAT.encode() not in raw:
        return {}
    about = decode(raw, EXPORT_VERSION, path)
    if about.get("classes_assumed"):
        del about["classes"]
    return about | {key: about["preprocessing"][key] for key in ("mean", "std")}


def _locate(source: str) -> Path:
    if is_model_name(source):
        return hub.download(source)
    if source.endswith(".onnx"):
        raise UsageError(f"{source} is for ONNX Runtime", "give the run, or a .safetensors export")
    if not (path := Path(source).expanduser()).is_dir():
        return path
    for name in (*BEST_FIRST, *hub.WEIGHT_FILES):
        if (path / name).is_file():
            return path / name
    held = some(each.name for each in path.iterdir()) or "nothing"
    raise UsageError(f"{path} has no checkpoint of a known name; it holds {held}", "name the file")


def as_checkpoint(weights: Weights) -> dict[str, Any]:
    """Returns the weights as a checkpoint that needs no other file, and has no optimiser."""
    named = {key: getattr(weights, key) for key in ("arch", "blurpool", "mean", "std")}
    content = {"model": weights.tensors, "classes": weights.classes, "input_size": weights.size}
    return {"format": files.FORMAT, "version": files.VERSION, **named, **content}


def load_pretrained(
    model: nn.Module, source: str, arch: str, classes: list[str], world: World
) -> None:
    """Loads the weights that rank 0 reads. Their head is kept only if it has these classes."""
    sent = io.BytesIO()
    if world.rank == 0:
        torch.save(as_checkpoint(read_weights(source, arch, needs_head=False)), sent)
    saved = files.decode_checkpoint(world.broadcast(sent.getvalue()), source)
    tensors, own = saved["model"], model.state_dict()
    if saved["classes"] != classes:
        for name in head_names(arch):
            tensors[name] = own[name].normal_(std=_HEAD_STD * (own[name].ndim > 1))
    load_weights(model, tensors, source, arch)
