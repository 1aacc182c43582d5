"""Checks that this node can train: its packages, its GPUs, the model and every phase's data."""

import importlib.util
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.job import INITIAL_WEIGHTS
from training.errors import missing
from training.machine import wait_for_fabric_manager


def check_node(
    argv: list[str] | None, world: int, node: int, gpus: int, has_data: bool, is_ours: bool = False
) -> dict[str, Any]:
    """Imports torch, which takes seconds, only to try `gpus` or an unlisted model.

    `argv` is the trainer's. With None, for a user's script, it only looks for torch and waits
    for the CUDA driver.
    `is_ours` says that this is the Python in which imagenet18 itself is installed.
    A user's model may need secrets, which come as JSON on standard input.
    """
    distributed = _package_folder("torch", is_ours) / "distributed"
    found = {"data": "its own copy"}
    if argv is None:
        wait_for_fabric_manager()
        return found
    from imagenet18.recipe.architectures import is_users, listed
    from training.args import parse_args

    _package_folder("torchvision", is_ours)
    args = parse_args(argv, world)
    resume = None if args.flags.get("auto_resume") else args.flags.get("resume")
    reads_it_here = resume not in (None, "", INITIAL_WEIGHTS) and node == 0
    if reads_it_here and not Path(str(resume)).expanduser().is_file():
        raise UsageError(f"there is no file {resume} to resume from", "give its path on node 0")
    groups_source = (distributed / "distributed_c10d.py").read_bytes()
    if args.flags.get("striped") and b"sort_ranks" not in groups_source:
        from training.distributed.gradients import cannot_stripe

        raise cannot_stripe()
    if gpus:
        from training.devices.cuda import try_every_gpu

        wait_for_fabric_manager()  # after the import, which the service's start overlaps
        try_every_gpu(gpus)
    if is_users(args.arch):
        os.environ.update(json.load(sys.stdin))
    if args.arch not in listed():
        from training.tools.models import check_model

        check_model(args.arch, [asdict(phase) for phase in args.schedule.data])
    if has_data:
        from training.data.datasets import open_for_training

        dataset = open_for_training(args.data, args.epochs)
        counts = dataset.count("train"), dataset.count("validation")
        found["data"] = f"{len(dataset.classes):,} classes and {counts[0]:,} + {counts[1]:,} images"
    return found


def _package_folder(name: str, is_ours: bool) -> Path:
    spec = importlib.util.find_spec(name)
    if spec and spec.origin:
        return Path(spec.origin).parent
    if is_ours:
        raise missing(name, "train")
    problem = f"{name} is not installed for {sys.executable}"
    raise UsageError(problem, "give --python, with the full path of a Python there that has it")
