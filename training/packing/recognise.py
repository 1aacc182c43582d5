"""Detects a dataset's layout."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from imagenet18.errors import UsageError
from imagenet18.store import is_url
from training.data import names
from training.data.classes import find_split
from training.data.trees import Bucket, Disk, Tree, Zip, join
from training.packing import folders
from training.packing.download import Download, several_datasets
from training.packing.layout import Layout

_DEPTH = 4  # Kaggle's ILSVRC/Data/CLS-LOC, and a folder around it
_CROWDED = 20  # a folder with more folders than this holds classes, so it is not searched
_ARCHIVES = (".zip", ".tar", ".gz", ".parquet")


# Layouts that their files' names reveal, in the order in which they are tried. Each is a
# MODULE:FUNCTION here, which takes a Download and returns a Layout, or None if it is another's.
LAYOUTS = (
    "tars:official",
    "parquet:parquet_shards",
    "tars:suffixed",
    "tars:webdataset",
)


def recognise(source: str, val_fraction: float | None, profile: str | None) -> Layout:
    tree = _open(source, profile)
    places, files = zip(*_landmarks(tree, "", 0), strict=True)
    download = Download(source, tree, [path for group in files for path in group])
    roots = [place for place in places if find_split(tree, place, "train")]
    if roots and _has_training_images(tree, root := roots[0]):
        if root and (rivals := [other for other in roots[1:] if not other.startswith(f"{root}/")]):
            raise several_datasets(tree, [root, *rivals])
        solution = next(iter(download.matching(folders.SOLUTION)), None)
        return folders.class_folders(tree, root, val_fraction, solution)
    for name in LAYOUTS:
        layout: Layout | None = resolve_name(f"training.packing.{name}")(download)
        if layout and val_fraction:
            problem = f"{source} has a validation set of its own"
            raise UsageError(problem, "leave out --val-fraction")
        if layout:
            return layout
    if zips := download.matching(r"imagenet-object-localization-challenge\.zip"):
        return recognise(tree.where(zips[0]), val_fraction, profile)
    return folders.class_folders(tree, roots[0] if roots else _unwrapped(tree), val_fraction, None)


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
