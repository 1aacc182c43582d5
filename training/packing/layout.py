"""The interface that every dataset layout implements."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from training.data.trees import Tree


class Sample(NamedTuple):
    name: str  # a path in the tree, or in an archive of it
    key: str  # its class: a name, or a label's digits
    weight: float  # its part of the layout's `weight`, for progress
    # Within an archive, reads the bytes, until the next sample is taken. Otherwise a worker does.
    read: Callable[[], bytes] | None = None


@dataclass
class Layout:
    kind: str
    tree: Tree
    samples: Callable[[str], Iterable[Sample]]  # of a split, always in the same order
    weight: float
    files: Callable[[], Iterable[str]]  # all that the samples depend on
    # For keys that are digits. It may grow as the samples are read.
    class_names: dict[str, str] = field(default_factory=dict)
