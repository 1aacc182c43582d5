"""Checks a model or its weights before a launch, and exports them after one."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.files import atomic_write, encode, replacing
from imagenet18.recipe.architectures import is_users
from imagenet18.recipe.schedule import DataPhase
from training.checkpoint import files
from training.checkpoint.files import write_tensors
from training.checkpoint.matching import shape_problem
from training.checkpoint.weights import (
    EXPORT_FORMAT,
    EXPORT_VERSION,
    as_checkpoint,
    load_model,
    read_sidecar,
    read_weights,
    settings_beside,
    sidecar_of,
)
from training.errors import needing
from training.models import MissingPackageError, build_model
from training.validation import eval_config_of, output_names


def check_model(arch: str, phases: list[dict[str, Any]], partial: bool = False) -> dict[str, Any]:
    """Checks that a model exists, and takes each of `phases`, a DataPhase as a dictionary.

    With `partial`, a package that the user's code needs and this computer lacks is only named.
    """
    try:
        model = build_model(arch, classes=2)
    except MissingPackageError as error:
        if partial:
            return {"lacking": error.package}
        raise
    # On the meta device a forward pass checks shapes and computes nothing. The user's own model
    # may need real values.
    model = model if is_users(arch) else model.to("meta")
    for phase in (DataPhase(**phase) for phase in phases):
        side = phase.val_size or phase.size
        shapes = [(phase.size, phase.size, True), (side, side + 8 * phase.rect_val, False)]
        for height, width, training in shapes:
            if problem := shape_problem(model.train(training), height, width):
                raise UsageError(
                    f"{arch} cannot take the {height} x {width} px images of epoch "
                    f"{phase.start}: {problem}",
                    "add the trainer flag --size with a size that it takes",
                )
    return {}


def check_weights(
    source: str, arch: str | None, output: str | None = None, classes: int | None = None
) -> dict[str, Any]:
    """Fetches and checks the weights that a run is to start from.

    With an `output`, writes them there for --pretrained. Otherwise they are for --resume.
    """
    weights = read_weights(source, arch, needs_head=not output)
    if not output and classes not in (None, weights.outputs):
        raise UsageError(
            f"{source} has {weights.outputs:,} outputs, and the data has {classes:,} classes",
            "give it as --pretrained, which puts a new head on it",
        )
    if output:
        write_tensors(as_checkpoint(weights), Path(output))
    return weights.about


def merge_settings(source: str, output: str) -> dict[str, Any]:
    """Writes weights and the settings from the JSON beside them into one file, for --resume.

    It writes nothing for a checkpoint of ours, or if there are no settings to add.
    """
    saved = files.decode_checkpoint(files.read_file(source), source)
    if "arch" not in saved and (beside := settings_beside(Path(source))):
        files.write_tensors(saved | beside, Path(output))
    return {}


def export(source: str, output: str, named: bool = True, arch: str | None = None) -> dict[str, Any]:
    """Writes a plain state dict or ONNX, with a JSON file that describes it.

    It replaces only an earlier export's files, or an `output` that the user has `named`.
    """
    path = Path(output)
    for taken in [sidecar_of(path)] + ([] if named else [path]):
        if taken.exists() and not read_sidecar(path):
            raise UsageError(f"{taken} is not part of an export of ours", "give -o another name")
    if Path(source).name in ("best.pt", "last.pt") and not files.is_intact(files.read_file(source)):
        other = "--last" if Path(source).name == "best.pt" else "without --last"
        raise UsageError(f"{source} is damaged", f"export the run's other weights, {other}")
    weights = read_weights(source, arch)
    config = eval_config_of(weights)
    about = {
        "format": EXPORT_FORMAT,
        "arch": weights.arch,
        "blurpool": weights.blurpool,
        "classes": output_names(weights),
        "classes_assumed": not weights.classes,
        "preprocessing": {
            "resize_short_side": config.short_side,
            "interpolation": "bilinear",
            "centre_crop": config.size,
            "mean": weights.mean,
            "std": weights.std,
        },
        "validation": asdict(config),
        "epochs_trained": weights.epochs,
    }
    if path.suffix == ".onnx":
        with needing("onnx"):
            from training.onnx_export import write_onnx

        write_onnx(load_model(weights), config.size, path)
    elif path.suffix == ".safetensors":
        import safetensors.torch

        with replacing(path) as tmp:
            tmp.write_bytes(
                safetensors.torch.save({k: v.contiguous() for k, v in weights.tensors.items()})
            )
    else:
        files.write_tensors(weights.tensors, path)
    written = encode(about, EXPORT_VERSION)
    atomic_write(sidecar_of(path), written)
    return {"weights": output, "about": str(sidecar_of(path)), **json.loads(written)}
