"""A checkpoint's weights under torchvision's names, with what is needed to use them beside them."""

import json
from pathlib import Path
from typing import Any

from imagenet18.formats.files import decode, encode, replacing, write_whole
from training import checkpoints
from training.device import MEAN, STD

VERSION = 1
FORMAT = "imagenet18-export"


def export(checkpoint: str, output: str) -> dict[str, Any]:
    saved = checkpoints.decode_checkpoint(checkpoints.read_file(checkpoint), checkpoint)
    protocol = saved["validation"]
    path = Path(output)
    about = {
        "format": FORMAT,
        "arch": saved["arch"],
        "blurpool": saved["blurpool"],
        "classes": saved["classes"],
        "preprocessing": {
            "resize_short_side": protocol["short_side"],
            "interpolation": "bilinear",
            "centre_crop": protocol["size"],
            "mean": MEAN,
            "std": STD,
        },
        "validation": protocol,
        "epochs_trained": saved["position"]["epoch"],
    }
    if path.suffix == ".safetensors":
        import safetensors.torch

        with replacing(path) as draft:
            draft.write_bytes(safetensors.torch.save(saved["model"]))
    else:
        checkpoints.write_tensors(saved["model"], path)
    write_whole(_sidecar(path), encode(about, VERSION))
    return {"weights": output, "about": str(_sidecar(path)), **json.loads(encode(about, VERSION))}


def read_sidecar(weights: str) -> dict[str, Any]:
    path = _sidecar(Path(weights))
    raw = path.read_bytes() if path.is_file() else b""
    return decode(raw, VERSION, path) if FORMAT.encode() in raw else {}


def _sidecar(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.json")
