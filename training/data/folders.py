"""Datasets as class folders: ROOT/train/CLASS/IMAGE, with ROOT-sz/160 and the like beside them."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imagenet18.errors import UsageError
from training.data import names, pictures
from training.data.source import Crops, Dataset, Images, Integers, Part, Pixels, Split

_MAX_DEPTH = 8  # of folders inside a class; also ends a loop of links

Listing = dict[str, list[str]]  # each class's images, relative to the split's folder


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
    folders = {
        (split, variant): _split_folder(
            _sibling(root, "" if variant in missing else variant), split
        )
        for split, variant in sorted(wanted)
    }
    listings = {folder: list_classes(folder) for folder in dict.fromkeys(folders.values())}
    reference = next(iter(folders.values()))  # a training folder, if any is wanted
    classes = names.in_label_order(listings[reference])
    for split in {split for split, _ in wanted}:
        _check_copies({f: listings[f] for (s, _), f in folders.items() if s == split})
    for folder, listing in listings.items():
        if unknown := listing.keys() - set(classes):
            raise UsageError(
                f"{folder} has classes that {reference} lacks: {names.some(unknown)}",
                "give both the same class folders, directly inside them",
            )

    images = {folder: _index(folder, listing, classes) for folder, listing in listings.items()}
    parts: dict[Part, Images] = {part: images[folder] for part, folder in folders.items()}
    absent = " or ".join(str(_sibling(root, variant)) for variant in missing)
    warning = f"there is no {absent}, so full-size images are resized on the fly, which is slower"
    return Dataset(classes, parts, [warning] if missing else [])


def open_for_scoring(root: Path) -> Dataset:
    """The validation images of a dataset, or of a bare set of class folders."""
    if not root.is_dir():
        raise UsageError(f"there is no folder {root}", "give a dataset's folder, or `demo`")
    folder = find_split(root, "validation") or root
    if folder == root and find_split(root, "train"):
        raise UsageError(f"{root} has no val or validation folder", "name the folder to score")
    listing = list_classes(folder)
    classes = names.in_label_order(listing)
    return Dataset(classes, {("validation", ""): _index(folder, listing, classes)})


def find_split(root: Path, split: Split) -> Path | None:
    spellings = names.SPLIT_NAMES[split]
    found = sorted(e.path for e in _entries(root) if e.name.lower() in spellings and e.is_dir())
    if len({Path(path).resolve() for path in found}) > 1:
        raise UsageError(f"{' and '.join(found)} could each be the {split} set", "rename one")
    return Path(found[0]) if found else None


def list_classes(folder: Path) -> Listing:
    """A folder with no images in it is not a class."""
    entries = _entries(folder)
    listing = {
        names.class_name(entry.name): files
        for entry in entries
        if entry.is_dir() and (files := sorted(_images_under(entry.path, entry.name, 0)))
    }
    loose = sum(names.is_image(entry.name) and not entry.is_dir() for entry in entries)
    if loose > sum(map(len, listing.values())):
        raise UsageError(
            f"the images in {folder} are not in class folders, so they have no labels",
            "put each in a folder named for its class",
        )
    if not listing:
        raise UsageError(f"{folder} holds no images", "put them in one folder for each class")
    return listing


def _sibling(root: Path, variant: str) -> Path:
    return Path(f"{root}{variant}")  # joined as text, as in the original


def _split_folder(root: Path, split: Split) -> Path:
    if folder := find_split(root, split):
        return folder
    raise UsageError(
        f"{root} has no {' or '.join(names.SPLIT_NAMES[split])} folder",
        "lay the data out as train/CLASS/IMAGE and val/CLASS/IMAGE",
    )


def _check_copies(copies: dict[Path, Listing]) -> None:
    """A resized copy that stopped half-way must not pass for the dataset."""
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


def _images_under(folder: str, relative: str, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise UsageError(f"{folder} is nested too deep", "look for a link that leads to itself")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_under(entry.path, f"{relative}/{entry.name}", depth + 1)
        elif names.is_image(entry.name):
            yield f"{relative}/{entry.name}"


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(str(folder)) as entries:
            return [entry for entry in entries if not names.is_litter(entry.name)]
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from error


def _decode(path: str) -> Image.Image:
    with pictures.opened(path, path) as picture:
        return pictures.to_rgb(picture)
