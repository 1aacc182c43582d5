"""Which images make each batch. Pure, so any rank can work out any batch of the run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from imagenet18.recipe.schedule import MIN_BATCH, DataPhase, Epoch
from imagenet18.recipe.settings import Settings
from training.data import crops
from training.data.source import Crops, Integers, Part


@dataclass(frozen=True)
class TrainingOrder:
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

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.indices), self.size, self.size, 3

    def crops(self, sizes: Integers) -> Crops:
        drawn = crops.draws(self.seed, self.epoch, self.indices)
        return crops.training_crops(sizes, drawn, self.min_scale, self.flip)


@dataclass(frozen=True)
class ValidationOrder:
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


Order = TrainingOrder | ValidationOrder


@dataclass(frozen=True)
class Protocol:
    """How validation is done. Scores can be compared only under the same protocol."""

    size: int
    short_side: int
    rect: bool
    batch: int
    flip: bool = False

    @classmethod
    def of(cls, phase: DataPhase, settings: Settings) -> "Protocol":
        margin = 1 if settings.no_crop else crops.VALIDATION_MARGIN
        size = phase.val_size or phase.size
        return cls(size, int(margin * size), phase.rect_val, phase.val_batch, settings.val_flip)


def training_orders(
    epoch: Epoch, images: int, starts: range, rank: int, settings: Settings
) -> Iterator[TrainingOrder]:
    """A rank's passes for the steps that begin at these positions of the shuffled epoch."""
    # RandomState's stream is frozen, so nodes with different versions of NumPy agree.
    shuffled = np.random.RandomState([settings.seed, epoch.number]).permutation(images)
    pass_size = math.ceil(epoch.batch / epoch.passes)
    for start in starts:
        # The last batch borrows from the first, just enough to give every rank an equal share.
        left = math.ceil((images - start) / epoch.world)
        share = min(epoch.batch, max(left, MIN_BATCH))
        mine = shuffled[(start + rank + epoch.world * np.arange(share)) % images]
        passes = max(1, min(math.ceil(share / pass_size), share // MIN_BATCH))
        for number, indices in enumerate(np.array_split(mine, passes), 1):
            yield TrainingOrder(
                part=("train", epoch.data.trndir),
                indices=indices,
                size=epoch.data.size,
                seed=settings.seed,
                epoch=epoch.number,
                min_scale=None if settings.no_crop else epoch.data.min_scale,
                flip=not settings.no_flip,
                weight=len(indices) / share,
                ends_step=number == passes,
                ragged=share < epoch.batch,
            )


def validation_orders(
    part: Part, count: int, sizes: Integers | None, protocol: Protocol, largest: int
) -> list[ValidationOrder]:
    """Every image once, in batches of at most `largest`. No image's crop depends on `largest`.

    `sizes` holds each image's width and height, and is needed only for rectangles.
    """
    if protocol.rect and sizes is not None:
        groups = crops.rectangular_groups(sizes, protocol.size, protocol.batch)
    else:
        groups = [(np.arange(count), protocol.size, protocol.size)]
    return [
        ValidationOrder(part, members[start : start + largest], protocol.short_side, height, width)
        for members, height, width in groups
        for start in range(0, len(members), largest)
    ]
