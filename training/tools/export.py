"""Exports a model as a plain state dict or as ONNX, with a JSON file that describes it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.files import atomic_write, encode, replacing
from training.checkpoint import files
from training.checkpoint.weights import (
    EXPORT_FORMAT,
    EXPORT_VERSION,
    load_model,
    read_sidecar,
    read_weights,
    sidecar_of,
)
from training.extras import needing
from training.inference import eval_config_of, output_names


def export(source: str, output: str, named: bool = True, arch: str | None = None) -> dict[str, Any]:
    """Replaces only an earlier export's files, or an `output` that the user has `named`."""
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
    atomic_write(sidecar_of(path), written := encode(about, EXPORT_VERSION))
    return {"weights": output, "about": str(sidecar_of(path)), **json.loads(written)}
