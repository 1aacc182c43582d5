"""The rules for the folders of splits and classes, wherever they are and whoever reads them."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from imagenet18.errors import UsageError
from imagenet18.text import plural
from training.data import names
from training.data.trees import Tree, has_images, join

_MAX_DEPTH = 8  # of folders inside a class; also ends a loop of links

Listing = dict[str, list[str]]  # each class's images, as paths in the tree

# Regular expressions. A folder of one of the first names wins over one of the second.
SPLIT_NAMES = {
    "train": ("train", "training|trainval"),
    "validation": ("val|validation", "valid|validate|dev|eval"),
    "test": ("test", "testing"),
}
DECORATED = 2  # the rank of a name like train.X1 or seg_train
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list to add warnings to. A refusal repeats them, since they often explain it."""
    warnings: list[str] = []
    try:
        yield warnings
    except UsageError as error:
        lines = [error.problem, *(f"Also, {warning}" for warning in warnings)]
        raise UsageError("\n".join(lines), error.fix) from error


def list_classes(tree: Tree, folders: list[str], warnings: list[str]) -> Listing:
    """Lists each class's images, over the folders of one split."""
    listing: Listing = {}
    for folder in folders:
        for name, files in _list_folder(tree, folder, warnings).items():
            listing.setdefault(name, []).extend(files)
    return listing


def list_images(tree: Tree, folder: str, warnings: list[str]) -> list[str]:
    """Lists the images in a folder and below it."""
    dangling: list[str] = []
    unreadable: list[str] = []

    def walk(path: str, depth: int) -> Iterator[str]:
        if depth > _MAX_DEPTH + 1:
            problem = f"{tree.where(path)} is nested too deep"
            raise UsageError(problem, "look for a link that leads to itself")
        entries, prefix = tree.entries(path), f"{path}/" if path else ""
        dangling.extend(prefix + name for name in entries.dangling)
        for name in entries.files:
            if names.is_image(name):
                yield prefix + name
            elif names.is_unreadable_image(name):
                unreadable.append(prefix + name)
        for name in entries.folders:
            yield from walk(prefix + name, depth + 1)

    images = sorted(walk(folder, 0))
    for paths, what in ((dangling, "links to nowhere"), (unreadable, "images of unknown formats")):
        if paths:
            warnings.append(f"{tree.where('')} has {what}, which are not read: {names.some(paths)}")
    return images


def order_warnings(classes: Collection[str]) -> list[str]:
    """Warns of numbered folders that other programs put in another order."""
    ours, theirs = names.in_label_order(classes), sorted(classes)
    if ours == theirs:
        return []
    at = next(index for index, name in enumerate(ours) if name != theirs[index])
    return [
        f"the classes are numbered, and are taken in numeric order, so output {at} is {ours[at]}. "
        f"torchvision's ImageFolder sorts them as text, where it is {theirs[at]}; for weights "
        "from such a program, name the folders by their outputs' numbers, padded with zeros"
    ]


def check_classes(validation: Collection[str], train: Collection[str], place: str) -> None:
    if unknown := set(validation) - set(train):
        raise UsageError(
            f"{place} has classes that the training set lacks: {names.some(unknown)}",
            "give both the same classes, with any class folders directly inside them",
        )


def check_several(classes: Collection[str], place: str) -> None:
    if len(classes) < 2:
        raise UsageError(
            f"{place} has only one class, {names.some(classes)!r}",
            "if that is a wrapper around the class folders, move them up out of it; "
            "if the labels are in a table, add --labels FILE",
        )


def _list_folder(tree: Tree, folder: str, warnings: list[str]) -> Listing:
    """Lists one folder of class folders. A folder with no images is not a class."""
    by_folder: Listing = {name: [] for name in tree.entries(folder).folders}
    loose: list[str] = []
    place = tree.where(folder)
    for path in list_images(tree, folder, warnings):
        name, nested, _ = path.removeprefix(f"{folder}/").partition("/")
        (by_folder[name] if nested else loose).append(path)
    listing = {names.class_name(name): files for name, files in by_folder.items() if files}
    if len(loose) > sum(map(len, listing.values())):
        raise UsageError(
            f"the images in {place} are not in class folders, so they have no labels",
            "put each in a folder named for its class, or add --labels FILE. For Kaggle's or the "
            "official ImageNet, give the folder that holds LOC_val_solution.csv or the devkit",
        )
    if not listing:
        raise UsageError(f"{place} holds no images", "put them in one folder for each class")
    if loose:
        count = plural(len(loose), "image")
        warnings.append(f"{place} has {count} in no class folder, left out: {names.some(loose)}")
    if empty := [name for name, files in by_folder.items() if not files]:
        warnings.append(
            f"these folders of {place} have no images, and are no class: {names.some(empty)}"
        )
    inner = {name: set(map(posixpath.dirname, files)) for name, files in listing.items()}
    if merged := [name for name in listing if len(inner[name]) > 1]:
        warnings.append(
            f"in {place}, several folders of images count as one class: {names.some(merged)}. "
            f"The first has {names.some(inner[merged[0]])}"
        )
    return listing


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
    inside = tree.entries(folder).folders
    if len(inside) != 1:
        return folder
    name = parse_split_name(inside[0])
    named = inside[0] == "images" or (name and name.split == split)
    wraps = named and tree.entries(join(folder, inside[0])).folders
    return join(folder, inside[0]) if wraps else folder
