"""Whether this node can train: its packages, its GPUs and every phase's data."""

import importlib.util
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from training.extras import missing
from training.request import read_request


def survey(argv: list[str], world: int, node: int, gpus: int, has_data: bool) -> dict[str, Any]:
    """torch takes seconds to import, so it is only looked at, unless there are `gpus` to try."""
    torch, _ = (_package_folder(name) for name in ("torch", "torchvision"))
    request = read_request(argv, world)
    resume = None if request.flags.get("auto_resume") else request.flags.get("resume")
    if resume and node == 0 and not Path(resume).expanduser().is_file():
        raise UsageError(f"there is no file {resume} to resume from", "give its path on node 0")
    distributed = torch / "distributed"
    groups_source = (distributed / "distributed_c10d.py").read_bytes()
    if request.flags.get("striped") and b"sort_ranks" not in groups_source:
        from training.gradients import cannot_stripe

        raise cannot_stripe()
    if gpus:
        from training.cuda import try_every_gpu

        try_every_gpu(gpus)
    data = "its copy from S3"
    if has_data:
        from training.data.datasets import open_for_training

        dataset = open_for_training(request.data, request.epochs)
        counts = dataset.count("train"), dataset.count("validation")
        data = f"{len(dataset.classes):,} classes and {counts[0]:,} + {counts[1]:,} images"
    return {"has_launch_module": (distributed / "launch.py").exists(), "data": data}


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        raise missing(name, "train")
    return Path(spec.origin).parent
