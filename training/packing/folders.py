"""Layouts whose images are loose files: in class folders, or labelled by a table."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator
from functools import partial

from imagenet18.errors import UsageError
from training.data import names
from training.data.classes import (
    Listing,
    Splits,
    check_classes,
    check_several,
    collecting_warnings,
    find_splits,
    list_classes,
    no_validation_set,
    order_warnings,
    warn_of_joined_and_unread,
)
from training.data.trees import Disk, Tree, join
from training.packing import labels
from training.packing.archives import Archives
from training.packing.layout import Layout, ReadOptions, Sample, Source, choose_validation
from training.packing.tables import read_solution

_SOLUTION = r"loc_val_solution\.csv"


def loose_images(source: Source, root: str) -> Layout:
    tree, options, place = source.tree, source.options, source.tree.where(root)
    with collecting_warnings() as warnings:
        splits = find_splits(tree, root)
        solutions = source.matching(_SOLUTION)[:1]
        if solutions and _is_kaggles(tree, splits, options):
            kind, tabled = "Kaggle's tree", _by_solution(tree, splits.validation[0], solutions[0])
        else:
            solutions, tables = [], _find_tables(source, root, splits)
            tabled = labels.label_images(tree, root, splits, tables, options, warnings)
            kind = "class folders"
            if tables:
                kind = (
                    f"images labelled by {' and '.join(posixpath.basename(t.path) for t in tables)}"
                )
        if any(splits) and not tabled:
            warn_of_joined_and_unread(tree, root, splits, warnings)

        def listing(split: str) -> Listing:
            folders = getattr(splits, split) or ([] if any(splits) or tabled else [root])
            return tabled.get(split) or list_classes(tree, folders, warnings)

        has = {split: bool(tabled.get(split) or getattr(splits, split)) for split in splits._fields}
        named = [split if has[split] else "" for split in ("validation", "test")]
        val_split = choose_validation(place, named[0], named[1], options)
        if options.scoring:
            if splits.train and not val_split:
                fix = "name the folder to score" + (", or add --val-on-test" if has["test"] else "")
                raise UsageError(f"{place} has no val or validation folder", fix)
            train, validation = {}, listing(val_split or ("train" if has["train"] else "test"))
        else:
            train = listing("train")
            _check_training_set(train, tree.where(next(iter(splits.train), root)))
            if not (val_split or options.val_fraction):
                known = labels.known_tables(tree, root, splits, ["test"]) if tabled else []
                raise no_validation_set(place, has["test"] or any(t.split for t in known))
            if options.val_fraction:
                train, validation = _hold_out(train, options.val_fraction, [*splits.train, root][0])
            else:
                validation = listing(val_split)
            check_classes(validation, train, f"the validation set of {place}")
    if "train" not in tabled:
        warnings += order_warnings(train)
    if not tabled:
        places = [root, *splits.train, *splits.validation]
        warnings += labels.unread_table_warnings(tree, source.paths, places, [train, validation])
    listings = {"train": train, "validation": validation}

    def files() -> Iterator[str]:
        yield from solutions
        yield from (path for each in listings.values() for paths in each.values() for path in paths)

    counts = [sum(map(len, each.values())) for each in listings.values()]
    layout = Layout(kind, tree, lambda split: _samples(tree, listings[split]), sum(counts), files)
    layout.warnings, layout.train_images = list(dict.fromkeys(warnings)), counts[0]
    layout.val_images, layout.classes = counts[1], len(train)
    layout.version = json.dumps(listings) if tabled and not solutions else ""
    plain = not (root or tabled or options.val_fraction or options.val_on_test or options.skip_bad)
    layout.in_place = plain and isinstance(tree, Disk)
    return layout


def _check_training_set(train: Listing, place: str) -> None:
    if not train:
        raise UsageError(
            f"{place} has no train folder, nor rows of a training set",
            "give the folder that holds both splits",
        )
    check_several(train, place)


def _find_tables(source: Source, root: str, splits: Splits) -> list[labels.Table]:
    """Returns the tables that are given, and the known ones for images in no class folders."""
    tree, options = source.tree, source.options
    given = labels.given_tables(tree, source.paths, options, splits)
    if any(not table.split for table in given):
        return given
    wanted = ["train", "test" if options.val_on_test else "validation"]
    wanted = [split for split in wanted if all(table.split != split for table in given)]
    classes = {name for folder in splits.train for name in tree.entries(folder).folders}
    folders = [folder for split in wanted for folder in getattr(splits, split)]
    for folder in folders if any(splits) else [root]:
        inside = tree.entries(folder).folders
        if len(inside) < 2 and (folder in splits.train or not classes.intersection(inside)):
            known = labels.known_tables(tree, root, splits, wanted)
            return given + [table for table in known if table.split or not given]
    return given


def _is_kaggles(tree: Tree, splits: Splits, options: ReadOptions) -> bool:
    others = [path for path in options.labels if not re.search(_SOLUTION, path.lower())]
    flat = any(names.is_image(name) for f in splits.validation for name in tree.entries(f).files)
    return flat and not others


def _by_solution(tree: Tree, folder: str, solution: str) -> dict[str, Listing]:
    images = list(filter(names.is_image, tree.entries(folder).files))
    table = labels.Table(tree, solution, "validation")
    found = read_solution(table.text(), images, table.origin)
    listing: Listing = {}
    for image in images:
        listing.setdefault(found[image], []).append(join(folder, image))
    return {"validation": listing}


def _samples(tree: Tree, listing: Listing) -> Iterator[Sample]:
    samples = (Sample(path, key, 1) for key, paths in listing.items() for path in paths)
    if not isinstance(tree, Archives):
        yield from samples
        return
    # A tar is read here, from front to back, since a compressed one cannot seek.
    for sample in sorted(samples, key=lambda sample: tree.offset(sample.name) or 0):
        in_tar = tree.offset(sample.name) is not None
        yield sample._replace(read=partial(sample.content, tree)) if in_tar else sample


def _hold_out(listing: Listing, fraction: float, folder: str) -> tuple[Listing, Listing]:
    """Splits by a hash of the name, so it is repeatable. Each class keeps a training image."""

    def digest(path: str) -> bytes:
        return hashlib.sha256(path.removeprefix(f"{folder}/").encode(errors="replace")).digest()

    train, validation = {}, {}
    for key, files in listing.items():
        count = min(max(1, round(len(files) * fraction)), len(files) - 1)
        held = set(sorted(files, key=digest)[:count])
        train[key] = [f for f in files if f not in held]
        validation[key] = sorted(held)
    return train, validation
