"""Detects a dataset's layout."""

import math
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

from imagenet18.errors import UsageError
from imagenet18.store import is_url
from training.data import names
from training.data.classes import ARCHIVE, find_splits, parse_split_name
from training.data.trees import Bucket, Disk, Tree, has_images, join
from training.packing.archives import Archives
from training.packing.folders import loose_images
from training.packing.labels import is_known_table
from training.packing.layout import Layout, ReadOptions, Sample, Source, several_datasets

_DEPTH = 4  # Kaggle's ILSVRC/Data/CLS-LOC, and a folder around it
_CROWDED = 20  # a folder with more folders than this holds classes, so it is not searched


# Layouts that their files' names reveal, in the order in which they are tried. Each is a
# MODULE:FUNCTION here, which takes a Source and returns a Layout, or None if it is another's.
LAYOUTS = (
    "tars:official",
    "parquet:parquet_shards",
    "tars:suffixed",
    "tars:webdataset",
)


def recognise(source: str, options: ReadOptions, profile: str | None = None) -> Layout:
    tree, name = _open(source, profile)
    if not name:
        return _recognise_tree(source, tree, options)
    # A shard stands for its whole set. No other file beside it is read.
    beside = [path for path in tree.entries("").files if not names.is_image(path)]
    unpacked = [each for each in tree.entries("").folders if each.startswith("ILSVRC2012_devkit")]
    beside += [
        path for each in unpacked for _, paths in _landmarks(tree, each, 0) for path in paths
    ]
    if layout := _from_shards(Source(source, tree, beside, options, [], name)):
        return layout
    if not ARCHIVE.search(name):
        raise UsageError(f"{source} has no training set beside it", "give the folder of all splits")
    return _recognise_tree(source, Archives(tree, name, {"": name}), options)


def _recognise_tree(given: str, tree: Tree, options: ReadOptions) -> Layout:
    places, files = zip(*_landmarks(tree, "", 0), strict=True)
    paths = [path for group in files for path in group]
    source = Source(given, tree, paths, options, [], has_images=has_images(tree, ""))
    roots = (place for place in places if _has_training_images(tree, place))
    if (root := next(roots, None)) is not None:
        if root and (rivals := [other for other in roots if not other.startswith(f"{root}/")]):
            raise several_datasets(tree, [root, *rivals])
        return loose_images(source, root)
    with_images = list(islice(_folders_with_images(tree, ""), 5))
    if layout := _from_shards(source):
        if with_images:
            unread = names.some(with_images)
            layout.warnings.append(f"{layout.kind} are read, and not the images in: {unread}")
        return layout
    kaggles = source.matching(r"imagenet-object-localization-challenge\.zip")[:1]
    archives = [path for path in paths if ARCHIVE.search(path)]
    # An image beside the archives of splits is a preview, but beside others it may be the data.
    of_splits = all(parse_split_name(posixpath.basename(path)) for path in archives)
    loose = with_images if of_splits else source.has_images
    if (kaggles or (archives and not loose)) and not isinstance(tree, Archives):
        return _recognise_tree(given, _mount(tree, kaggles or archives), options)
    return loose_images(source, _unwrapped(tree, ""))


def _from_shards(source: Source) -> Layout | None:
    for name in LAYOUTS:
        layout: Layout | None = resolve_name(f"training.packing.{name}")(source)
        if layout:
            layout.warnings += source.warnings
            fraction = source.options.val_fraction
            return _hold_out(layout, fraction) if fraction else layout
    return None


def _hold_out(layout: Layout, fraction: float) -> Layout:
    """Holds out evenly spaced images of each class, since shards are read as a stream."""

    def samples(split: str) -> Iterator[Sample]:
        seen = Counter[str]()
        for sample in layout.samples("train"):
            before, now = (math.ceil(round((seen[sample.key] + n) * fraction, 9)) for n in (-1, 0))
            seen[sample.key] += 1
            if (now > before) == (split == "validation"):
                yield sample

    images = layout.train_images and round(layout.train_images * (1 - fraction))
    return replace(layout, samples=samples, train_images=images)


def _open(source: str, profile: str | None) -> tuple[Tree, str]:
    """Opens SOURCE. For a file, opens its folder, and also returns its name."""
    remote = is_url(source)
    if not remote and not Path(source).exists():
        raise UsageError(
            f"there is no {source}", "give a folder, an archive, or s3://BUCKET/PREFIX"
        )
    readable = bool(ARCHIVE.search(source)) or source.lower().endswith(".parquet")
    is_file = readable if remote else Path(source).is_file()
    if is_file and not readable:
        fix = "give a folder, a .zip, .tar or .tgz, or a shard; a table of labels goes in --labels"
        raise UsageError(f"{source} is not a dataset", fix)
    folder, name = posixpath.split(source) if is_file else (source, "")
    tree = Bucket(folder, profile) if remote else Disk(Path(folder))
    if name and name not in tree.entries("").files:
        raise UsageError(f"there is no {source}")
    return tree, name


def _mount(tree: Tree, archives: list[str]) -> Archives:
    """Opens a folder's only archive, or those that are named for splits."""
    if len(archives) == 1:
        return Archives(tree, archives[0], {"": archives[0]})
    if not all(parse_split_name(posixpath.basename(path)) for path in archives):
        raise several_datasets(tree, archives)
    return Archives(tree, "", {path: path for path in archives})


def _landmarks(tree: Tree, folder: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    """Lists folders near the top, each with the files in it that are not images."""
    entries = tree.entries(folder)
    yield folder, [join(folder, name) for name in entries.files if not names.is_image(name)]
    if depth < _DEPTH and len(entries.folders) <= _CROWDED:
        for name in entries.folders:
            if name != "Annotations":  # Kaggle's has a train folder too, of XML
                yield from _landmarks(tree, join(folder, name), depth + 1)


def _has_training_images(tree: Tree, root: str) -> bool:
    return any(has_images(tree, folder) for folder in find_splits(tree, root).train)


def _folders_with_images(tree: Tree, folder: str) -> Iterator[str]:
    paths = (join(folder, name) for name in tree.entries(folder).folders)
    return (path for path in paths if has_images(tree, path))


def _unwrapped(tree: Tree, folder: str, depth: int = 0) -> str:
    """Descends through a folder that holds all the images, as an archive's top one does."""
    entries = tree.entries(folder)
    if any(map(is_known_table, entries.files)) or depth == _DEPTH:
        return folder
    inner = [join(folder, name) for name in entries.folders]
    if len(inner) > 1 and not entries.dangling:
        inner = list(islice(_folders_with_images(tree, folder), 2))
    if len(inner) != 1 or any(find_splits(tree, folder)):
        return folder
    inside = tree.entries(inner[0])
    wraps = inside.folders or any(map(is_known_table, inside.files))
    return _unwrapped(tree, inner[0], depth + 1) if wraps else folder
