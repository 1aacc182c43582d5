"""Labels loose images from tables: those that are given, or those that a known layout has."""

import posixpath
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from imagenet18.documents import decode_text
from imagenet18.errors import UsageError
from imagenet18.text import amount, plural
from training.data import names
from training.data.classes import (
    SPLIT_NAMES,
    Listing,
    SplitName,
    Splits,
    list_images,
    parse_split_name,
)
from training.data.trees import Disk, Tree, join
from training.packing.archives import READ_ERRORS, Archives
from training.packing.layout import ReadOptions
from training.packing.tables import ImageIndex, Row, disagrees_with_folders, read_table

MAX_BYTES = 500_000_000
_MAX_TABLES_CHECKED = 20  # against the class folders beside them
_SUFFIXES = (".csv", ".tsv", ".txt")
_WHOLE_SET = ("labels", "metadata", "trainlabels", "_classes")  # tables named for no split
_NO_LABEL = ("na", "n/a", "#n/a", "nan", "null", "none", "-1", "-", "?")
_CLASS_COLUMNS = {"val_annotations.txt": "2"}  # Tiny ImageNet's has no header, and has boxes
_SPREADSHEET_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Table(NamedTuple):
    tree: Tree
    path: str
    split: str | None  # as its name or its folder says

    @property
    def origin(self) -> str:
        return self.tree.where(self.path)

    def text(self) -> str:
        try:
            with self.tree.open(self.path) as file:
                if self.tree.stamp(self.path)[0] > MAX_BYTES:
                    raise UsageError(f"{self.origin} is over the limit of {amount(MAX_BYTES)}")
                raw = file.read()
        except READ_ERRORS as error:
            why = getattr(error, "strerror", error)
            raise UsageError(f"cannot read {self.origin}: {why}") from error
        if raw.startswith(_SPREADSHEET_MARKS) or "\0" in (text := decode_text(raw)):
            raise UsageError(f"{self.origin} is not a text file", "save it as CSV")
        return text


def given_tables(tree: Tree, paths: list[str], options: ReadOptions, splits: Splits) -> list[Table]:
    """Finds each --labels on this computer, or else by its name among the dataset's `paths`."""
    tables = []
    for given in map(Path, options.labels):
        inside = [path for path in paths if tree.where(path) == str(given)]
        if not given.exists() and not isinstance(tree, Disk):
            inside = [path for path in paths if posixpath.basename(path) == given.name]
        if len(inside) == 1:
            tables.append(_table(tree, inside[0], splits))
        else:
            tables.append(_table(Disk(given.parent), given.name, Splits([], [], [])))
    if [table.split for table in tables] == ["test"] and not (splits.test or options.val_on_test):
        return [tables[0]._replace(split=None)]  # such as blood_test_results.csv
    return tables


def known_tables(tree: Tree, root: str, splits: Splits, wanted: list[str]) -> list[Table]:
    """Returns the tables of the usual names, for the `wanted` splits or for all."""
    ranked: dict[str | None, dict[Table, int]] = {}
    for folder in dict.fromkeys([root, *(folder for split in splits for folder in split)]):
        for name in tree.entries(folder).files:
            if is_known_table(name):
                table, named = _table(tree, join(folder, name), splits), _split_in_name(name)
                ranked.setdefault(table.split, {})[table] = named.rank if named else 0
    tables = []
    for ranks in (ranked[split] for split in [None, *wanted] if split in ranked):
        best = [table for table, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1:
            rivals = " and ".join(table.origin for table in best)
            raise UsageError(f"{rivals} could each hold the labels", "name one with --labels")
        tables += best
    if any(table.split for table in tables):
        return [table for table in tables if table.split or not _lists_only_classes(table)]
    return tables


def _lists_only_classes(table: Table) -> bool:
    """True for the labels.txt that Caffe's lists come with, which names no image."""
    is_text = table.path.lower().endswith(".txt")
    return is_text and not any(
        names.has_image_extension(w) for w in re.split(r"[\s,;|]", table.text())
    )


def unread_table_warnings(
    tree: Tree, paths: list[str], folders: list[str], listings: list[Listing]
) -> list[str]:
    """Warns of each table in or above `folders` that gives their images other classes."""
    near = [
        path
        for path in paths
        if path.lower().endswith(_SUFFIXES)
        and any(f"{folder}/".startswith(path[: path.rfind("/") + 1]) for folder in folders)
    ]
    if not near:
        return []
    if isinstance(tree, Archives):  # a compressed tar cannot seek back
        near.sort(key=lambda path: tree.offset(path) or 0)
    class_of = {p: name for each in listings for name, files in each.items() for p in files}
    warnings = []
    for table in (Table(tree, path, None) for path in near[:_MAX_TABLES_CHECKED]):
        with suppress(UsageError):  # it is no table of images
            if disagrees_with_folders(table.text(), class_of):
                warnings.append(
                    f"{table.origin} lists the images, but is not read: their folders are taken "
                    "for the classes. If it holds the classes, add --labels"
                )
    return warnings


def is_known_table(name: str) -> bool:
    stem, suffix = posixpath.splitext(name.lower())
    return suffix in _SUFFIXES and bool(stem in _WHOLE_SET or _split_in_name(name))


def label_images(
    tree: Tree,
    root: str,
    splits: Splits,
    tables: list[Table],
    options: ReadOptions,
    warnings: list[str],
) -> dict[str, Listing]:
    """Returns a listing for each split that the tables cover."""
    folders = splits._asdict()
    placed: dict[str, tuple[str, str]] = {}  # each image's split and class
    seen: set[str] = set()
    for table in tables:
        scope = folders.get(table.split or "") or [root]
        images = [image for folder in scope for image in list_images(tree, folder, warnings)]
        seen.update(images)
        column = _CLASS_COLUMNS.get(posixpath.basename(table.path), options.label_column)
        rows = read_table(table.text(), table.origin, ImageIndex(images), column, warnings)
        _check_missing(rows, table, tree.where(scope[0]), options, warnings)
        for row in rows:
            if not (row.images and row.label):
                continue
            image = _choose_image(row, table, splits)
            by_name = table.split if table.split != "train" else None  # train.csv may list all
            place = row.split or by_name or _folder_split(image, splits) or "train", row.label
            if (before := placed.setdefault(image, place)) != place:
                raise UsageError(
                    f"{table.origin}, line {row.line}: {row.written} is {place[1]!r} in the "
                    f"{place[0]} set, and was already {before[1]!r} in the {before[0]} set",
                    "keep one row for each image",
                )
    listings: dict[str, Listing] = {}
    for image, (split, label) in sorted(placed.items()):
        listings.setdefault(split, {}).setdefault(label, []).append(image)
    covered = [None, *(listings.keys() - {"test"})]
    if unlabelled := [p for p in seen - placed.keys() if _folder_split(p, splits) in covered]:
        origins = " and ".join(table.origin for table in tables)
        count = plural(len(unlabelled), "image")
        warnings.append(f"{origins} has no label for {count}, left out: {names.some(unlabelled)}")
    warnings += _class_warnings({label for _, label in placed.values()})
    return listings


def _class_warnings(classes: set[str]) -> list[str]:
    folded = Counter(name.casefold() for name in classes)
    doubts = {
        "differ only in case, and are kept apart": [n for n in classes if folded[n.casefold()] > 1],
        "may mean no label; empty cells are left out": [
            name for name in classes if name.casefold() in _NO_LABEL
        ],
        "look like several labels, and each counts as one": [
            name
            for name in classes
            if len(parts := re.split(r"[ ,;|]+", name)) > 1 and {*parts} <= classes
        ],
    }
    return [f"these classes {why}: {names.some(found)}" for why, found in doubts.items() if found]


def _table(tree: Tree, path: str, splits: Splits) -> Table:
    named = _split_in_name(posixpath.basename(path))
    return Table(tree, path, named.split if named else _folder_split(path, splits))


def _split_in_name(name: str) -> SplitName | None:
    return parse_split_name(posixpath.splitext(name)[0])


def _folder_split(path: str, splits: Splits) -> str | None:
    for split, folders in zip(SPLIT_NAMES, splits, strict=True):
        if any(path.startswith(f"{folder}/") for folder in folders):
            return split
    return None


def _check_missing(
    rows: list[Row], table: Table, place: str, options: ReadOptions, warnings: list[str]
) -> None:
    if not (missing := [row for row in rows if not row.images]):
        return
    listed = ", ".join(f"{row.written!r} (line {row.line})" for row in missing[:5])
    problem = f"{table.origin} has {plural(len(missing), 'row')} with no image in {place}: {listed}"
    if not options.skip_bad:
        raise UsageError(problem, "correct them, or add --skip-bad to leave them out")
    warnings.append(problem)


def _choose_image(row: Row, table: Table, splits: Splits) -> str:
    """Of images with one name, takes the one in the row's split, or outside the test set."""
    own = [path for path in row.images if row.split and _folder_split(path, splits) == row.split]
    images = own or [p for p in row.images if _folder_split(p, splits) != "test"] or row.images
    if len(images) > 1:
        raise UsageError(
            f"{table.origin}, line {row.line}: {row.written} could be {names.some(images)}",
            "write each file's path from the dataset's folder",
        )
    return images[0]
