"""Times a few training steps at each image size, in one process, for an estimate."""

import io
import time
from contextlib import closing, redirect_stdout
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from imagenet18.formats.heartbeat import HeartbeatWriter
from imagenet18.recipe.schedule import Epoch
from training.args import parse_args
from training.build import set_up
from training.data.generated import open_synthetic
from training.data.sampler import load_batches, plan_epochs
from training.data.source import Dataset
from training.trainer import Trainer

_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 6, 4, 200  # for each size
_MOST_CPU_PIXELS = 64 * 128**2  # in a pass; a CPU is no faster with more


def time_steps(argv: list[str], batches: list[tuple[int, int]]) -> dict[str, Any]:
    """`argv` are the trainer's flags, and `batches` each size with the images in its pass."""
    with TemporaryDirectory() as logdir, redirect_stdout(io.StringIO()):  # the trainer's log
        args = parse_args(["synthetic", *argv, "--logdir", logdir], world=1)
        trainer, args, dataset = set_up(args, lambda: False, HeartbeatWriter())
        speeds = []
        for size, batch in batches:
            if not trainer.world.device.is_gpu:
                batch = min(batch, max(8, _MOST_CPU_PIXELS // size**2))
            epoch = next(each for each in args.epochs if each.data.size == size)
            seconds = _step_seconds(trainer, replace(epoch, batch=batch, passes=1), dataset)
            speeds.append({"size": size, "batch": batch, "images_per_second": batch / seconds})
        trainer.world.leave()
    return {"speeds": speeds}


def _step_seconds(trainer: Trainer, epoch: Epoch, dataset: Dataset) -> float:
    """Returns the median of the later half of the steps, since the first ones are slow."""
    trainer.train_images = epoch.batch
    dataset = open_synthetic(dataset.parts, epoch.batch, len(dataset.classes))
    config, world = trainer.config, trainer.world
    plan = replace(plan_epochs((epoch,), 0, dataset, config, world)[0], validation=None)
    trainer.capture_graph(plan)
    times: list[float] = []
    with closing(load_batches([plan] * _MOST_STEPS, dataset, config, world)) as batches:
        while len(times) < _FEWEST_STEPS or (sum(times) < _SECONDS and len(times) < _MOST_STEPS):
            began = time.perf_counter()
            trainer.train(plan, batches)
            times.append(time.perf_counter() - began)
    return median(times[len(times) // 2 :])
