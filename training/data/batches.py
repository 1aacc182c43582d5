"""Decides which images make each batch, as a pure function of the seed and the epoch."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from imagenet18.recipe.schedule import MIN_BATCH, DataPhase, Epoch
from imagenet18.recipe.settings import TrainConfig
from training.data import crops
from training.data.source import Crops, Integers, Part


@dataclass(frozen=True)
class TrainSpec:
    """One forward pass of one rank."""

    part: Part
    indices: Integers
    size: int
    seed: int
    epoch: int
    min_scale: float | None
    flip: bool
    weight: float  # its part of the rank's share of the step
    ends_step: bool
    ragged: bool  # from the epoch's short last batch
    smooth: bool = False  # as sharp as validation's images, at a small cost in speed

    @property
    def pass_seed(self) -> int:
        """Seeds dropout and mixing. Within an epoch, a pass is known by its first image."""
        return zlib.crc32(f"{self.seed} {self.epoch} {self.indices[0]}".encode())

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.indices), self.size, self.size, 3

    def crops(self, sizes: Integers) -> Crops:
        drawn = crops.draws(self.seed, self.epoch, self.indices)
        return replace(
            crops.training_crops(sizes, drawn, self.min_scale, self.flip), smooth=self.smooth
        )


@dataclass(frozen=True)
class EvalSpec:
    part: Part
    indices: Integers
    short_side: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.indices), self.height, self.width, 3

    def crops(self, sizes: Integers) -> Crops:
        return crops.centre_crops(sizes, self.short_side, self.height, self.width)


BatchSpec = TrainSpec | EvalSpec


@dataclass(frozen=True)
class EvalConfig:
    """How validation is done. Scores can be compared only under the same config."""

    size: int
    short_side: int
    rect: bool
    batch: int
    flip: bool = False

    @classmethod
    def of(cls, phase: DataPhase, config: TrainConfig) -> "EvalConfig":
        margin = 1 if config.no_crop else crops.VALIDATION_MARGIN
        size = phase.val_size or phase.size
        return cls(size, int(margin * size), phase.rect_val, phase.val_batch, config.val_flip)


def train_specs(
    epoch: Epoch, images: int, starts: range, rank: int, config: TrainConfig
) -> Iterator[TrainSpec]:
    """Yields a rank's passes for the steps that begin at these positions of the shuffled epoch."""
    # RandomState's stream is frozen, so nodes with different versions of NumPy agree.
    shuffled = np.random.RandomState([config.seed, epoch.number]).permutation(images)
    pass_size = math.ceil(epoch.batch / epoch.passes)
    fills = config.fill_last_batch and images >= epoch.global_batch
    for start in starts:
        # The last batch borrows from the first, at least enough to give every rank an equal share.
        left = epoch.batch if fills else math.ceil((images - start) / epoch.world)
        share = min(epoch.batch, max(left, MIN_BATCH))
        mine = shuffled[(start + rank + epoch.world * np.arange(share)) % images]
        passes = max(1, min(math.ceil(share / pass_size), share // MIN_BATCH))
        for number, indices in enumerate(np.array_split(mine, passes), 1):
            yield TrainSpec(
                part=("train", epoch.data.trndir),
                indices=indices,
                size=epoch.data.size,
                seed=config.seed,
                epoch=epoch.number,
                min_scale=None if config.no_crop else epoch.data.min_scale,
                flip=not config.no_flip,
                weight=len(indices) / share,
                ends_step=number == passes,
                ragged=share < epoch.batch,
                smooth=epoch.in_last_phase,
            )


def eval_specs(
    part: Part, count: int, sizes: Integers | None, eval_config: EvalConfig, largest: int
) -> list[EvalSpec]:
    """Lists every image once, in batches of at most `largest`, which changes no image's crop.

    `sizes` holds each image's width and height, and is needed only for rectangles.
    """
    if eval_config.rect and sizes is not None:
        groups = crops.rectangular_groups(sizes, eval_config.size, eval_config.batch)
    else:
        groups = [(np.arange(count), eval_config.size, eval_config.size)]
    return [
        EvalSpec(part, members[start : start + largest], eval_config.short_side, height, width)
        for members, height, width in groups
        for start in range(0, len(members), largest)
    ]
