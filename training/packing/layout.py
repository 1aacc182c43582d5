"""The interface that every dataset layout implements."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from training.data.trees import Tree


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a dataset's splits and labels."""

    val_fraction: float | None = None
    val_on_test: bool = False
    labels: Sequence[str] = ()
    label_column: str | None = None
    skip_bad: bool = False
    scoring: bool = False  # data with no validation set is then all validation


class Sample(NamedTuple):
    name: str  # a path in the tree, or in an archive of it
    key: str  # its class: a name, or a label's digits
    weight: float  # its part of the layout's `weight`, for progress
    # Within an archive, reads the bytes, until the next sample is taken. Otherwise a worker does.
    read: Callable[[], bytes] | None = None

    def content(self, tree: Tree) -> bytes:
        if self.read:
            return self.read()
        with tree.open(self.name) as file:
            return file.read()


@dataclass
class Layout:
    kind: str
    tree: Tree
    samples: Callable[[str], Iterable[Sample]]  # of a split, always in the same order
    weight: float
    files: Callable[[], Iterable[str]]  # all that the samples depend on
    # For keys that are digits. It may grow as the samples are read.
    class_names: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    version: str = ""  # tells apart readings of the same files, as by other labels
    train_images: int | None = None  # these three, if they are known without reading the images
    val_images: int | None = None
    classes: int | None = None
    in_place: bool = False  # the trainer can read it without a pack
