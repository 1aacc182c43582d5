"""Compiles, and has cuDNN search for kernels, while a rank waits for its data."""

import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from imagenet18.formats import pack
from imagenet18.paths import absolute
from imagenet18.recipe.settings import TrainConfig
from training.args import TrainArgs
from training.distributed.world import World
from training.engine.engine import Engine
from training.models import build_model
from training.optimizers import is_graphed

_USUAL_CLASSES = 1000


def warm_up(
    args: TrainArgs, config: TrainConfig, world: World, is_waiting: Callable[[], bool]
) -> None:
    """Tries each training shape on a model that is then thrown away. `world` is not yet joined."""
    trains = not (config.evaluate or config.bench)
    shapes_are_known = not config.min_steps  # or the data's size decides the batch
    has_work = world.device.is_gpu or config.compile
    if not (is_waiting() and trains and shapes_are_known and has_work):
        return
    shapes = list(dict.fromkeys(epoch.pass_shape for epoch in args.epochs))
    if config.compile:  # the ranks share a cache, so each begins with another shape
        first = world.local_rank % len(shapes)
        shapes = shapes[first:] + shapes[:first]
    model = build_model(config.arch, _classes(args.data), config.init_bn0, config.blurpool)
    engine = Engine(model, config, world)
    for batch, size in shapes:
        if is_waiting():
            _try_shape(engine, batch, size, is_graphed(config, world), world)
    del engine, model
    gc.collect()


def _try_shape(engine: Engine, batch: int, size: int, graphed: bool, world: World) -> None:
    if graphed:
        engine.capture_graph(batch, size)
        return
    images = world.device.images(np.zeros((batch, size, size, 3), np.uint8))
    labels = world.device.upload(np.zeros(batch, np.int64))
    engine.forward_backward(images, labels, weight=1, reduce=False)


def _classes(data: str) -> int:
    """A pack's manifest arrives before its images."""
    path = Path(absolute(data), pack.FILE)
    manifest = pack.Manifest.decode(path.read_bytes() if path.is_file() else b"", path)
    return len(manifest.classes) if manifest else _USUAL_CLASSES
