"""The interface between a way of storing images and everything that reads them."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES

Integers = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Split = Literal["train", "validation"]
# A split, and a schedule's `trndir` or `valdir`: "-sz/160", say, or "" for full size.
Part = tuple[Split, str]


@dataclass(frozen=True)
class Crops:
    """For each image of a batch, the box that fills its output: left, top, right, bottom."""

    boxes: Integers
    flips: NDArray[np.bool_]
    # For validation: the size that each image is first brought to. The boxes then only cut, and
    # are black where they reach outside it.
    resized: Integers | None = None
    smooth: bool = False  # for training: match the sharpness of Pillow's resize


class Images(Protocol):
    @property
    def labels(self) -> Integers: ...

    def sizes(self, indices: Integers) -> Integers:
        """A width and a height for each index."""

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        """Fills `out`, which is batch x height x width x RGB."""


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    parts: dict[Part, Images]
    warnings: list[str] = field(default_factory=list)
    packed: bool = False

    def count(self, split: Split) -> int:
        return max((len(v.labels) for (s, _), v in self.parts.items() if s == split), default=0)

    @property
    def is_full_imagenet(self) -> bool:
        """Allows for a few damaged files having been left out."""
        return (
            len(self.classes) == 1000
            and all(name[0] == "n" and name[1:].isdigit() for name in self.classes)
            and 0.99 <= self.count("train") / IMAGENET_TRAIN_IMAGES <= 1
            and 0.99 <= self.count("validation") / IMAGENET_VAL_IMAGES <= 1
        )
