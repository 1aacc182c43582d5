"""Exports a checkpoint's weights as a plain state dict, with a JSON file that describes them."""

import json
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.files import atomic_write, decode, encode, replacing
from training.checkpoint import files
from training.devices.base import MEAN, STD

VERSION = 1
FORMAT = "imagenet18-export"


def export(checkpoint: str, output: str, named: bool = True) -> dict[str, Any]:
    """Replaces only an earlier export's files, or an `output` that the user has `named`."""
    path = Path(output)
    for taken in [_sidecar(path)] + ([] if named else [path]):
        if taken.exists() and not read_sidecar(output):
            raise UsageError(f"{taken} is not part of an export of ours", "give -o another name")
    try:
        saved = files.decode_checkpoint(files.read_file(checkpoint), checkpoint)
    except UsageError as error:
        other = "--last" if Path(checkpoint).name == "best.pt" else "without --last"
        raise UsageError(error.problem, f"export the run's other weights, {other}") from error
    eval_config = saved["validation"]
    about = {
        "format": FORMAT,
        "arch": saved["arch"],
        "blurpool": saved["blurpool"],
        "classes": saved["classes"],
        "preprocessing": {
            "resize_short_side": eval_config["short_side"],
            "interpolation": "bilinear",
            "centre_crop": eval_config["size"],
            "mean": MEAN,
            "std": STD,
        },
        "validation": eval_config,
        "epochs_trained": saved["position"]["epoch"],
    }
    if path.suffix == ".safetensors":
        import safetensors.torch

        with replacing(path) as tmp:
            tmp.write_bytes(safetensors.torch.save(saved["model"]))
    else:
        files.write_tensors(saved["model"], path)
    atomic_write(_sidecar(path), encode(about, VERSION))
    return {"weights": output, "about": str(_sidecar(path)), **json.loads(encode(about, VERSION))}


def read_sidecar(weights: str) -> dict[str, Any]:
    path = _sidecar(Path(weights))
    raw = path.read_bytes() if path.is_file() else b""
    return decode(raw, VERSION, path) if FORMAT.encode() in raw else {}


def _sidecar(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.json")
