"""Whether this node can train: its packages, and every phase's data. It does not import torch."""

import importlib.util
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from training.data.datasets import open_for_training
from training.extras import missing
from training.request import read_request


def survey(argv: list[str], world: int, node: int) -> dict[str, Any]:
    torch, _ = (_package_folder(name) for name in ("torch", "torchvision"))
    request = read_request(argv, world)
    resume = request.flags.get("resume")
    if resume and node == 0 and not Path(resume).expanduser().is_file():
        raise UsageError(f"there is no file {resume} to resume from", "give its path on node 0")
    dataset = open_for_training(request.data, request.epochs)
    return {
        "has_launch_module": (torch / "distributed" / "launch.py").exists(),
        "classes": len(dataset.classes),
        "train_images": dataset.count("train"),
        "val_images": dataset.count("validation"),
        "warnings": dataset.warnings,
    }


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        raise missing(name, "train")
    return Path(spec.origin).parent
