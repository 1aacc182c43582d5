"""Opens whatever DATA names."""

from collections.abc import Callable
from pathlib import Path

from imagenet18.paths import absolute
from imagenet18.recipe.schedule import Epoch
from training.data import folders, generated, packed
from training.data.classes import check_several
from training.data.source import Dataset, Part

_GENERATED: dict[str, Callable[[set[Part]], Dataset]] = {
    "demo": generated.open_demo,
    "synthetic": generated.open_synthetic,
}


def open_for_training(location: str, epochs: tuple[Epoch, ...]) -> Dataset:
    """Opens every phase's data now, so that none is found wanting after an hour."""
    wanted: set[Part] = {("train", epoch.data.trndir) for epoch in epochs}
    wanted |= {("validation", epoch.data.valdir) for epoch in epochs}
    dataset = open_parts(location, wanted)
    check_several(dataset.classes, location)
    return dataset


def open_parts(location: str, wanted: set[Part]) -> Dataset:
    if location in _GENERATED:
        return _GENERATED[location](wanted)
    root = Path(absolute(location))
    if manifest := packed.read_manifest(root):
        return packed.open_pack(root, manifest, wanted)
    return folders.open_folders(root, wanted)
