"""The rules for class folders, which hold wherever the folders are and whoever reads them."""

import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from imagenet18.errors import UsageError
from imagenet18.text import plural
from training.data import names
from training.data.trees import Tree

_MAX_DEPTH = 8  # of folders inside a class; also ends a loop of links

Listing = dict[str, list[str]]  # each class's images, as paths in the tree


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
