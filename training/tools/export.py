"""Exports a checkpoint's weights as a plain state dict, with a JSON file that describes them."""

import json
from pathlib import Path
from typing import Any

from imagenet18.formats.files import atomic_write, decode, encode, replacing
from training.checkpoint import files
from training.devices.base import MEAN, STD

VERSION = 1
FORMAT = "imagenet18-export"


def export(checkpoint: str, output: str) -> dict[str, Any]:
    saved = files.decode_checkpoint(files.read_file(checkpoint), checkpoint)
    eval_config = saved["validation"]
    path = Path(output)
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
