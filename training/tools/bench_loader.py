"""Measures the images that the loader delivers a CPU-second, its workers included."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import Epoch, phase_starts, resolve
from imagenet18.recipe.settings import TrainConfig
from training.data import loader
from training.data.batches import BatchSpec, train_specs
from training.data.datasets import open_for_training
from training.data.loader import load
from training.data.packed import PackedImages
from training.data.source import Dataset

_MOST_IMAGES = 4096  # far more than a processor's cache holds, and few enough to keep decoded
_BATCH = 128


def bench_loader(data: str, schedule: str, workers: int, seconds: float) -> dict[str, Any]:
    loaded = load_schedule(schedule)
    epochs = resolve(loaded, loaded.tuned_world or 1)
    phases = []
    for epoch in phase_starts(epochs):
        if epoch.data.keep_dl:
            continue
        dataset = open_for_training(data, (epoch,))
        images = dataset.parts["train", epoch.data.trndir]
        epoch = replace(epoch, world=1, batch=_BATCH, passes=1)
        speeds = {"jpeg": images_per_cpu_second(dataset, epoch, workers, seconds)}
        if isinstance(images, PackedImages):
            keep_decoded(images)
            speeds["decoded"] = images_per_cpu_second(dataset, epoch, workers, seconds)
        phases += [
            {"size": epoch.data.size, "mode": mode, "images_per_cpu_second": speed}
            for mode, speed in speeds.items()
        ]
    return {"workers": workers, "phases": phases}


def keep_decoded(images: PackedImages) -> None:
    path = loader.reserve_shared(1)
    os.truncate(path, images.decoded_bytes)  # sparse: only what is touched takes room
    images.keep_decoded_in(path)
    path.unlink()


def images_per_cpu_second(dataset: Dataset, epoch: Epoch, workers: int, seconds: float) -> float:
    images = min(dataset.count("train"), _MOST_IMAGES)

    def deliver(passes: Iterator[int], seconds: float) -> int:
        def specs() -> Iterator[BatchSpec]:
            for number in passes:
                shuffled = replace(epoch, number=number)
                yield from train_specs(
                    shuffled, images, range(0, images, epoch.batch), 0, TrainConfig()
                )

        delivered = 0
        size = epoch.batch * epoch.data.size**2 * 3
        end = time.monotonic() + seconds
        with closing(load(dataset.parts, specs(), workers, size, size)) as batches:
            for _, _, labels in batches:
                delivered += len(labels)
                if time.monotonic() > end:
                    break
        return delivered

    deliver(iter([0]), float("inf"))  # fills the page cache, and any cache of ours
    began = _cpu_seconds()
    return deliver(count(1), seconds) / (_cpu_seconds() - began)


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
