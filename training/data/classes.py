"""The rules for class folders, which hold wherever the folders are and whoever reads them."""

import os
from collections.abc import Collection, Iterator

from imagenet18.errors import UsageError
from training.data import names
from training.data.trees import Tree, join

_MAX_DEPTH = 8  # of folders inside a class; also ends a loop of links

Listing = dict[str, list[str]]  # each class's images, relative to the split's folder


def find_split(tree: Tree, root: str, split: str) -> str | None:
    spellings = names.SPLIT_NAMES[split]
    found = [join(root, name) for name in tree.entries(root).folders if name.lower() in spellings]
    if len({os.path.realpath(tree.where(path)) for path in found}) > 1:  # not just a link
        rivals = " and ".join(map(tree.where, found))
        raise UsageError(f"{rivals} could each be the {split} set", "rename one")
    return found[0] if found else None


def list_classes(tree: Tree, folder: str) -> Listing:
    """Lists each class's images. A folder with no images is not a class."""
    entries = tree.entries(folder)
    listing = {
        names.class_name(name): files
        for name in entries.folders
        if (files := sorted(_images_under(tree, folder, name, 0)))
    }
    if sum(map(names.is_image, entries.files)) > sum(map(len, listing.values())):
        raise UsageError(
            f"the images in {tree.where(folder)} are not in class folders, so they have no labels",
            "put each in a folder named for its class. For Kaggle's or the official download, run "
            "`imagenet18 data prepare` on the folder that holds LOC_val_solution.csv or the devkit",
        )
    if not listing:
        raise UsageError(
            f"{tree.where(folder)} holds no images", "put them in one folder for each class"
        )
    return listing


def check_classes(validation: Collection[str], train: Collection[str], place: str) -> None:
    if unknown := set(validation) - set(train):
        raise UsageError(
            f"{place} has classes that the training set lacks: {names.some(unknown)}",
            "give both the same class folders, directly inside them",
        )


def check_several(classes: Collection[str], place: str) -> None:
    if len(classes) < 2:
        raise UsageError(
            f"{place} has only one class, {names.some(classes)!r}",
            "if that is a wrapper around the class folders, move them up out of it",
        )


def _images_under(tree: Tree, folder: str, relative: str, depth: int) -> Iterator[str]:
    path = join(folder, relative)
    if depth > _MAX_DEPTH:
        raise UsageError(
            f"{tree.where(path)} is nested too deep", "look for a link that leads to itself"
        )
    entries = tree.entries(path)
    yield from (f"{relative}/{name}" for name in entries.files if names.is_image(name))
    for name in entries.folders:
        yield from _images_under(tree, folder, f"{relative}/{name}", depth + 1)
