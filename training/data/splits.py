"""Finds the folders of the training, validation and test sets by their usual names."""

import os
import re
from typing import NamedTuple

from imagenet18.errors import UsageError
from training.data import names
from training.data.trees import Tree, has_images, join

# Regular expressions. A folder of one of the first names wins over one of the second.
SPLIT_NAMES = {
    "train": ("train", "training|trainval"),
    "validation": ("val|validation", "valid|validate|dev|eval"),
    "test": ("test", "testing"),
}
DECORATED = 2  # the rank of a name like train.X1 or seg_train
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


class SplitName(NamedTuple):
    split: str
    rank: int  # lower is surer


class Splits(NamedTuple):
    """Each split's folders. It has several if it comes in numbered parts."""

    train: list[str]
    validation: list[str]
    test: list[str]


def words_for(split: str) -> str:
    """Returns a regular expression for a split's names."""
    return f"(?:{'|'.join(SPLIT_NAMES[split])})"


def parse_split_name(name: str) -> SplitName | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", ARCHIVE.sub("", name.strip())).lower()
    found = []
    for split, spellings in SPLIT_NAMES.items():
        patterns = [*spellings, rf"(.+[-_. =])?{words_for(split)}([-_. ].*|\d+|set)?"]
        ranks = (rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, name))
        found += [SplitName(split, rank) for rank in list(ranks)[:1]]
    return found[0] if len(found) == 1 else None  # train_val is neither


def has_year(name: str) -> bool:
    return bool(re.search(r"(?<!\d)(19|20)\d\d(?!\d)", name))


def find_splits(tree: Tree, root: str) -> Splits:
    """Returns no folders if those in `root` are classes, as in bus, car and train."""
    entries = tree.entries(root)
    parsed = {join(root, name): parse_split_name(name) for name in entries.folders}
    named = {
        path: name
        for path, name in parsed.items()
        if name and (name.rank == 0 or has_images(tree, path))
    }
    lacking = {"train", "validation"} - {name.split for name in named.values()}
    for link in entries.dangling:
        if (name := parse_split_name(link)) and name.rank < DECORATED and name.split in lacking:
            problem = f"{tree.where(join(root, link))} is a link to nowhere"
            raise UsageError(problem, "mount its disk, or repair the link")
    others = [path for path in parsed if path not in named]
    if not (named and _are_splits(tree, named, others)):
        return Splits([], [], [])
    return Splits(*(_folders_of(tree, split, named) for split in SPLIT_NAMES))


def warn_of_joined_and_unread(tree: Tree, root: str, splits: Splits, warnings: list[str]) -> None:
    """Names the folders that are joined into one split, and those that are in none."""
    for split, parts in (("training", splits.train), ("validation", splits.validation)):
        if len(parts) > 1:
            warnings.append(f"these folders are read as one {split} set: {names.some(parts)}")
    known = [os.path.realpath(tree.where(path)) for paths in splits for path in paths]
    unread = [
        name
        for name in tree.entries(root).folders
        if not any(
            f"{path}/".startswith(f"{os.path.realpath(tree.where(join(root, name)))}/")
            for path in known
        )
        and has_images(tree, join(root, name))
    ]
    if unread:
        where = tree.where(root)
        warnings.append(
            f"these folders of {where} are no split, and are not read: {names.some(unread)}"
        )


def no_validation_set(place: str, has_test: bool) -> UsageError:
    fix = "add --val-fraction 0.1, to hold out a tenth of each class"
    if has_test:
        problem = f"{place} has a training and a test set, and no validation set"
        return UsageError(problem, f"{fix}; or --val-on-test, to validate on the test set")
    problem = f"{place} has no validation set, such as a val folder"
    return UsageError(problem, f"{fix}; or rename your own to val")


def _are_splits(tree: Tree, named: dict[str, SplitName], others: list[str]) -> bool:
    def holds_classes(path: str) -> bool:
        entries = tree.entries(path)
        return len(entries.folders) >= max(1, sum(map(names.is_image, entries.files)))

    nested = set(filter(holds_classes, named))
    plain = {path for path, name in named.items() if name.rank < DECORATED}
    if nested & plain or {"train", "validation"} <= {named[path].split for path in plain}:
        return True
    if len({named[path].split for path in nested}) > 1:
        return True
    several = len({name.split for name in named.values()}) > 1
    alone = not any(has_images(tree, path) for path in others)
    return alone and bool(several or plain or (nested and _are_parts(list(named))))


def _are_parts(paths: list[str]) -> bool:
    """True for names that differ only in a number, which is no year and no fold."""
    own = [path.rpartition("/")[2] for path in paths]
    rivals = any(has_year(name) or "fold" in name.lower() for name in own)
    return len(paths) == 1 or (
        len({re.sub(r"\d+", "0", path) for path in paths}) == 1 and not rivals
    )


def _folders_of(tree: Tree, split: str, named: dict[str, SplitName]) -> list[str]:
    ranks = {path: name.rank for path, name in named.items() if name.split == split}
    best = [path for path, rank in ranks.items() if rank == min(ranks.values())]
    distinct = sorted({os.path.realpath(tree.where(path)): path for path in best[::-1]}.values())
    if distinct and split != "test" and not _are_parts(distinct):
        rivals = " and ".join(map(tree.where, distinct))
        raise UsageError(f"{rivals} could each be the {split} set", "rename one")
    return [_unwrapped(tree, path, split) for path in distinct]


def _unwrapped(tree: Tree, folder: str, split: str) -> str:
    """Descends from train to train/train or train/images, which unpacking often makes."""
    if len(inside := tree.entries(folder).folders) != 1:
        return folder
    named = inside[0] == "images" or ((name := parse_split_name(inside[0])) and name.split == split)
    wraps = named and tree.entries(join(folder, inside[0])).folders
    return join(folder, inside[0]) if wraps else folder
