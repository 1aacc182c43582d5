"""Opens whatever DATA names: generated images, a pack, or class folders.

Those are ROOT/train/CLASS/IMAGE, with ROOT-sz/160 and the like beside them.
"""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from imagenet18.errors import UsageError
from imagenet18.paths import absolute
from imagenet18.recipe.schedule import Epoch
from training.data import generated, names, packed, pictures
from training.data.classes import (
    Listing,
    check_classes,
    check_several,
    collecting_warnings,
    find_splits,
    list_classes,
    order_warnings,
    warn_of_joined_and_unread,
)
from training.data.source import Crops, Dataset, Images, Integers, Part, Pixels, Split
from training.data.trees import Disk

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
    return open_folders(root, wanted)


@dataclass(frozen=True)
class FolderImages:
    folder: Path
    files: NDArray[np.bytes_]  # not a list, which each forked worker would slowly copy
    labels: Integers

    def sizes(self, indices: Integers) -> Integers:
        found = []
        for path in self._paths(indices):
            with pictures.opened(path, path) as picture:
                found.append(picture.size)
        return np.array(found, dtype=np.int64).reshape(-1, 2)

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        pictures.paint((pictures.read_rgb(path, path) for path in self._paths(indices)), crops, out)

    def _paths(self, indices: Integers) -> list[str]:
        return [str(self.folder / os.fsdecode(file)) for file in self.files[indices]]


def open_folders(root: Path, wanted: Collection[Part]) -> Dataset:
    missing = sorted({variant for _, variant in wanted if not _sibling(root, variant).is_dir()})
    if missing and not root.is_dir():
        raise UsageError(f"there is no folder {root}", "give a dataset's folder, or `demo`")
    places = {
        (split, variant): (split, root if variant in missing else _sibling(root, variant))
        for split, variant in sorted(wanted)
    }
    with collecting_warnings() as warnings:
        listings = {
            place: _list_split(*place, warnings) for place in dict.fromkeys(places.values())
        }
        classes = names.in_label_order(next(iter(listings.values())))  # training's, if it is wanted
        for split in {split for split, _ in wanted}:
            _check_copies({top: each for (s, top), each in listings.items() if s == split})
        for (split, top), listing in listings.items():
            check_classes(listing, classes, f"the {split} set of {top}")
    images = {place: index_images(place[1], each, classes) for place, each in listings.items()}
    parts: dict[Part, Images] = {part: images[place] for part, place in places.items()}
    if absent := " or ".join(str(_sibling(root, variant)) for variant in missing):
        warnings.append(
            f"there is no {absent}, so full-size images are resized on the fly; a pack from "
            "`imagenet18 data prepare` loads faster"
        )
    return Dataset(classes, parts, [*dict.fromkeys(warnings), *order_warnings(classes)])


def index_images(root: Path, listing: Listing, classes: list[str]) -> FolderImages:
    files = [os.fsencode(file) for name in classes for file in listing.get(name, [])]
    counts = [len(listing.get(name, [])) for name in classes]
    return FolderImages(root, np.array(files), np.repeat(np.arange(len(classes)), counts))


def _sibling(root: Path, variant: str) -> Path:
    return Path(f"{root}{variant}")  # joined as text, as in the original


def _list_split(split: Split, root: Path, warnings: list[str]) -> Listing:
    tree = Disk(root)
    splits = find_splits(tree, "")
    if not (folders := getattr(splits, split)):
        raise UsageError(
            f"{root} has no {'train' if split == 'train' else 'val or validation'} folder",
            "lay the data out as train/CLASS/IMAGE and val/CLASS/IMAGE, or pack it with "
            "`imagenet18 data prepare`, which can hold out a --val-fraction",
        )
    warn_of_joined_and_unread(tree, "", splits, warnings)
    return list_classes(tree, folders, warnings)


def _check_copies(copies: dict[Path, Listing]) -> None:
    """Raises if resized copies differ in their counts, as when one was left half made."""
    (first, expected), *others = copies.items()
    for other, listing in others:
        classes = expected.keys() | listing.keys()
        if odd := [c for c in classes if len(expected.get(c, [])) != len(listing.get(c, []))]:
            raise UsageError(
                f"{first} and {other} hold different numbers of images in: {names.some(odd)}",
                "complete the resized copy, or remove it to resize on the fly",
            )
