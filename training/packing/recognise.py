"""Detects a dataset's layout."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.store import is_url
from training.data import names
from training.data.classes import find_split
from training.data.trees import Bucket, Disk, Tree, Zip, join
from training.packing import folders, tars
from training.packing.layout import Layout
from training.packing.shards import check_whole, several_datasets

_DEPTH = 4  # Kaggle's ILSVRC/Data/CLS-LOC, and a folder around it
_CROWDED = 20  # a folder with more folders than this holds classes, so it is not searched
_ARCHIVES = (".zip", ".tar", ".gz", ".parquet")
_VAL = "(val|validation)"


def recognise(source: str, val_fraction: float | None, profile: str | None) -> Layout:
    tree = _open(source, profile)
    places, files = zip(*_landmarks(tree, "", 0), strict=True)
    paths = [path for group in files for path in group]

    def matching(pattern: str) -> list[str]:
        return [path for path in paths if re.search(rf"(^|/){pattern}$", path, re.IGNORECASE)]

    def splits(pattern: str) -> dict[str, list[str]] | None:
        found = {
            "train": matching(pattern.format("train")),
            "validation": matching(pattern.format(_VAL)),
        }
        if found["train"] and not found["validation"]:
            raise UsageError(
                f"{source} has {found['train'][0]} and no validation files", "download them too"
            )
        if not found["train"]:
            return None
        for group in found.values():
            check_whole(tree, group)
        return found

    roots = [place for place in places if find_split(tree, place, "train")]
    if roots and _has_training_images(tree, root := roots[0]):
        if root and (rivals := [other for other in roots[1:] if not other.startswith(f"{root}/")]):
            raise several_datasets(tree, [root, *rivals])
        solution = next(iter(matching(folders.SOLUTION)), None)
        return folders.class_folders(tree, root, val_fraction, solution)
    if archives := splits(r"ILSVRC2012_img_{}\.tar"):
        devkits = matching(r"ILSVRC2012_devkit_t12\.tar(\.gz)?") + matching(r"data/meta\.mat")
        if not devkits:
            fix = "put ILSVRC2012_devkit_t12.tar.gz beside them"
            raise UsageError("the validation archive has no labels without the devkit", fix)
        layout = tars.official(tree, archives["train"][0], archives["validation"][0], devkits[0])
    elif shards := splits(r"([^/]*[-_])?{}([-_/][^/]*)?\.parquet"):
        from training.packing.parquet import parquet_shards

        layout = parquet_shards(tree, shards, next(iter(matching(r"classes\.py")), None))
    elif archives := splits(r"{}_images(_\d+)?\.tar\.gz"):
        layout = tars.suffixed(tree, archives)
    elif shards := splits(r"([^/]*[-_])?{}[-_/]\d+\.tar"):
        layout = tars.webdataset(tree, shards)
    elif zips := matching(r"imagenet-object-localization-challenge\.zip"):
        return recognise(tree.where(zips[0]), val_fraction, profile)
    else:
        root = roots[0] if roots else _unwrapped(tree)
        return folders.class_folders(tree, root, val_fraction, None)
    if val_fraction:
        raise UsageError(f"{source} has a validation set of its own", "leave out --val-fraction")
    return layout


def _open(source: str, profile: str | None) -> Tree:
    """Opens SOURCE. For an archive other than a zip, opens its folder, with the other parts."""
    remote = is_url(source)
    if not remote and not Path(source).exists():
        raise UsageError(f"there is no {source}", "give a folder, a zip, or s3://BUCKET/PREFIX")
    is_file = source.lower().endswith(_ARCHIVES) if remote else Path(source).is_file()
    if is_file and not source.lower().endswith(_ARCHIVES):
        raise UsageError(f"{source} is not a dataset", "give the folder that holds the images")
    folder, name = posixpath.split(source) if is_file else (source, "")
    tree = Bucket(folder, profile) if remote else Disk(Path(folder))
    if name and name not in tree.entries("").files:
        raise UsageError(f"there is no {source}")
    return Zip(tree, name) if name.lower().endswith(".zip") else tree


def _landmarks(tree: Tree, folder: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    """Lists folders near the top, each with the files in it that are not images."""
    entries = tree.entries(folder)
    yield folder, [join(folder, name) for name in entries.files if not names.is_image(name)]
    if depth < _DEPTH and len(entries.folders) <= _CROWDED:
        for name in entries.folders:
            if name != "Annotations":  # Kaggle's has a train folder too, of XML
                yield from _landmarks(tree, join(folder, name), depth + 1)


def _has_training_images(tree: Tree, root: str) -> bool:
    return any(map(names.is_image, _first_files(tree, find_split(tree, root, "train") or "")))


def _first_files(tree: Tree, folder: str, depth: int = 0) -> Iterator[str]:
    entries = tree.entries(folder)
    yield from entries.files
    for name in entries.folders[:_CROWDED] if depth < _DEPTH else []:
        yield from _first_files(tree, join(folder, name), depth + 1)


def _unwrapped(tree: Tree) -> str:
    """Descends through the single top folder that an archive often has."""
    inside = tree.entries("").folders
    return inside[0] if len(inside) == 1 and len(tree.entries(inside[0]).folders) > 1 else ""
