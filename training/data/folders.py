"""Datasets as class folders: ROOT/train/CLASS/IMAGE, with ROOT-sz/160 and the like beside them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imagenet18.errors import UsageError
from training.data import names, pictures
from training.data.classes import Listing, check_classes, find_split, list_classes
from training.data.source import Crops, Dataset, Images, Integers, Part, Pixels, Split
from training.data.trees import Disk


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
        pictures.paint(map(_decode, self._paths(indices)), crops, out)

    def _paths(self, indices: Integers) -> list[str]:
        return [f"{self.folder}/{os.fsdecode(file)}" for file in self.files[indices]]


def open_folders(root: Path, wanted: Collection[Part]) -> Dataset:
    missing = sorted({variant for _, variant in wanted if not _sibling(root, variant).is_dir()})
    if missing and not root.is_dir():
        raise UsageError(f"there is no folder {root}", "give a dataset's folder, or `demo`")
    roots = {variant: _sibling(root, variant) for _, variant in wanted}
    roots |= dict.fromkeys(missing, root)
    folders = {(split, v): _split_folder(roots[v], split) for split, v in sorted(wanted)}
    listings = {path: list_classes(Disk(path), "") for path in dict.fromkeys(folders.values())}
    reference = next(iter(folders.values()))  # a training folder, if any is wanted
    classes = names.in_label_order(listings[reference])
    for split in {split for split, _ in wanted}:
        _check_copies({f: listings[f] for (s, _), f in folders.items() if s == split})
    for folder, listing in listings.items():
        check_classes(listing, classes, str(folder))

    images = {folder: _index(folder, listing, classes) for folder, listing in listings.items()}
    parts: dict[Part, Images] = {part: images[folder] for part, folder in folders.items()}
    absent = " or ".join(str(_sibling(root, variant)) for variant in missing)
    warning = f"there is no {absent}, so full-size images are resized on the fly, which is slower"
    return Dataset(classes, parts, [warning] if missing else [])


def open_for_scoring(root: Path) -> Dataset:
    """The validation images of a dataset, or of a bare set of class folders."""
    if not root.is_dir():
        raise UsageError(f"there is no folder {root}", "give a dataset's folder, or `demo`")
    folder = root / (find_split(Disk(root), "", "validation") or "")
    if folder == root and find_split(Disk(root), "", "train"):
        raise UsageError(f"{root} has no val or validation folder", "name the folder to score")
    listing = list_classes(Disk(folder), "")
    classes = names.in_label_order(listing)
    return Dataset(classes, {("validation", ""): _index(folder, listing, classes)})


def _sibling(root: Path, variant: str) -> Path:
    return Path(f"{root}{variant}")  # joined as text, as in the original


def _split_folder(root: Path, split: Split) -> Path:
    if folder := find_split(Disk(root), "", split):
        return root / folder
    raise UsageError(
        f"{root} has no {' or '.join(names.SPLIT_NAMES[split])} folder",
        "lay the data out as train/CLASS/IMAGE and val/CLASS/IMAGE, or pack any download with "
        "`imagenet18 data prepare`",
    )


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


def _index(folder: Path, listing: Listing, classes: list[str]) -> FolderImages:
    files = [os.fsencode(file) for name in classes for file in listing.get(name, [])]
    counts = [len(listing.get(name, [])) for name in classes]
    return FolderImages(folder, np.array(files), np.repeat(np.arange(len(classes)), counts))


def _decode(path: str) -> Image.Image:
    with pictures.opened(path, path) as picture:
        return pictures.to_rgb(picture)
