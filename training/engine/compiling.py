"""torch.compile for the training shapes, with later shapes compiled while earlier ones train."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from imagenet18 import bundle
from imagenet18.paths import absolute
from imagenet18.recipe.schedule import Epoch
from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World

Call = Callable[[nn.Module, Tensor], Tensor]

_MOST_COMPILED_SHAPES = 64


def call_model(model: nn.Module, images: Tensor) -> Tensor:
    logits: Tensor = model(images)
    return logits


def compile_call(split: bool, backend: Any = "inductor") -> Call:
    """Compiles `call_model`. With `split`, into one graph for each of DDP's buckets."""
    if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):  # on SSH hosts it is relative
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = absolute(folder)
    torch.compiler.config.recompile_limit = _MOST_COMPILED_SHAPES
    torch._dynamo.config.optimize_ddp = split
    return torch.compile(call_model, dynamic=False, backend=backend)


def splits_graph(config: TrainConfig, world: World) -> bool:
    """Split graphs overlap the reduction with backward, which pays only between machines."""
    return world.machines > 1 and not config.cuda_graphs


@contextmanager
def precompiling(
    epochs: tuple[Epoch, ...], classes: int, config: TrainConfig, world: World
) -> Iterator[None]:
    """Runs one process on each node that puts the shapes after the first in Inductor's cache."""
    later = list(dict.fromkeys((epoch.batch // epoch.passes, epoch.data.size) for epoch in epochs))[
        1:
    ]
    # A process outside the group cannot know DDP's buckets.
    if not (config.compile and later) or world.local_rank or splits_graph(config, world):
        yield
        return
    arguments = {
        "arch": config.arch,
        "classes": classes,
        "blurpool": config.blurpool,
        "precision": config.precision,
        "device": world.device.target.type,
        "shapes": later,
    }
    argv = [sys.executable, "-m", "training.tools", "precompile"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(bundle.ROOT), *sys.path])}
    # If it fails, the ranks compile each shape when they reach it.
    with subprocess.Popen(
        argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as helper:
        assert helper.stdin
        with helper.stdin:
            helper.stdin.write(json.dumps(arguments).encode())
        try:
            yield
        finally:
            helper.kill()
