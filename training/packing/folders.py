"""Layouts whose images are loose files: class folders, and Kaggle's tree."""

import hashlib
import posixpath
import re
from collections.abc import Iterator

from imagenet18.errors import UsageError
from imagenet18.recipe.document import decode_text
from training.data import names
from training.data.classes import Listing, check_classes, check_several, find_split, list_classes
from training.data.trees import Tree, join
from training.packing.layout import Layout, Sample

SOLUTION = "loc_val_solution.csv"
_LIKE_SPLITS = ("training", "valid", "testing")


def class_folders(
    tree: Tree, root: str, val_fraction: float | None, solution: str | None
) -> Layout:
    """Reads class folders. `solution` is Kaggle's label file, for a flat validation folder."""
    val_folder = find_split(tree, root, "validation")
    train_folder = find_split(tree, root, "train")
    if val_folder and train_folder is None:
        raise UsageError(
            f"{tree.where(root)} has no train folder", "give the folder that holds both"
        )
    if val_folder and val_fraction:
        raise UsageError(
            f"{tree.where(val_folder)} is the validation set", "leave out --val-fraction"
        )
    if not val_folder:
        _check_split_names(tree, root)
    if val_fraction and train_folder and not tree.entries(train_folder).folders:
        train_folder = None  # here `train` is a class's name, not a split
    train_folder = train_folder or root
    train = list_classes(tree, train_folder)
    kind = "class folders"
    check_several(train, tree.where(train_folder))
    if not val_folder:
        if not val_fraction:
            fix = "`data prepare --val-fraction 0.1` packs it with a tenth of each class held out"
            raise UsageError(f"{tree.where(root)} has no val or validation folder", fix)
        val_folder = train_folder
        (train, validation) = _hold_out(train, val_fraction)
    elif solution and any(map(names.is_image, tree.entries(val_folder).files)):
        validation = _by_solution(tree, val_folder, solution)
        kind = "Kaggle's tree"
    else:
        validation = list_classes(tree, val_folder)
    check_classes(validation, train, tree.where(val_folder))

    splits = {"train": (train_folder, train), "validation": (val_folder, validation)}

    def samples(split: str) -> Iterator[Sample]:
        folder, listing = splits[split]
        return (
            Sample(join(folder, file), key, 1) for key, files in listing.items() for file in files
        )

    def files() -> Iterator[str]:
        yield from filter(None, [solution])
        yield from (sample.name for split in splits for sample in samples(split))

    count = sum(len(files) for _, listing in splits.values() for files in listing.values())
    return Layout(kind, tree, samples, count, files)


def read_solution(raw: bytes, images: list[str], origin: str) -> dict[str, str]:
    """Reads each image's WordNet id. Columns are found by content, not by heading."""
    by_stem = {posixpath.splitext(image)[0].lower(): image for image in images}
    labels: dict[str, str] = {}
    for number, line in enumerate(decode_text(raw).lower().split("\n"), 1):
        words = re.findall(r"[\w.-]+", line)
        stems = (posixpath.splitext(word)[0] for word in words)
        image = next((by_stem[stem] for stem in stems if stem in by_stem), None)
        label = next((word for word in words if re.fullmatch(r"n\d{8}", word)), None)
        if image and label and labels.setdefault(image, label) != label:
            raise UsageError(
                f"{origin}, line {number}: {image} already has another label", "keep one"
            )
    if unlabelled := set(images) - labels.keys():
        raise UsageError(
            f"{origin} has no label for: {names.some(unlabelled)}",
            "use the whole file, with its ImageId and PredictionString columns",
        )
    return labels


def _check_split_names(tree: Tree, root: str) -> None:
    for name in tree.entries(root).folders:
        if name.lower() in _LIKE_SPLITS and tree.entries(join(root, name)).folders:
            raise UsageError(
                f"{tree.where(join(root, name))} is named like a split, but is not train or val",
                "name the splits train and val, or link those names to them",
            )


def _by_solution(tree: Tree, folder: str, solution: str) -> Listing:
    images = list(filter(names.is_image, tree.entries(folder).files))
    with tree.open(solution) as file:
        labels = read_solution(file.read(), images, tree.where(solution))
    listing: Listing = {}
    for image in images:
        listing.setdefault(labels[image], []).append(image)
    return listing


def _hold_out(listing: Listing, fraction: float) -> tuple[Listing, Listing]:
    """Splits by a hash of the name, so it is repeatable. Each class keeps a training image."""
    train, validation = {}, {}
    for key, files in listing.items():
        count = min(max(1, round(len(files) * fraction)), len(files) - 1)
        shuffled = sorted(files, key=lambda f: hashlib.sha256(f.encode(errors="replace")).digest())
        held = set(shuffled[:count])
        train[key] = [f for f in files if f not in held]
        validation[key] = sorted(held)
    return train, validation
