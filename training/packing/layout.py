"""What every dataset layout is recognised from, and the interface that it implements."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from imagenet18.errors import UsageError
from training.data import names
from training.data.classes import (
    ARCHIVE,
    DECORATED,
    SPLIT_NAMES,
    has_year,
    no_validation_set,
    parse_split_name,
    words_for,
)
from training.data.trees import Tree, join

# A shard's path without its extension. {} is the split, which its name or its folder's has.
SHARD_STEM = r"([^/]*[-_.=])?{}\d*([-_.][^/]*)?(/[^/]*)?"
_INFO = "_info.json"  # timm's WebDataset downloads list their shards in it
_ANY_SPLIT = "|".join(map(words_for, SPLIT_NAMES))
T = TypeVar("T")


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a dataset's splits and labels."""

    val_fraction: float | None = None
    val_on_test: bool = False
    labels: Sequence[str] = ()
    label_column: str | None = None
    skip_bad: bool = False
    scoring: bool = False  # data with no validation set is then all validation


class Sample(NamedTuple):
    name: str  # a path in the tree, or in an archive of it
    key: str  # its class: a name, or a label's digits
    weight: float  # its part of the layout's `weight`, for progress
    # Within an archive, reads the bytes, until the next sample is taken. Otherwise a worker does.
    read: Callable[[], bytes] | None = None

    def content(self, tree: Tree) -> bytes:
        if self.read:
            return self.read()
        with tree.open(self.name) as file:
            return file.read()


@dataclass
class Layout:
    kind: str
    tree: Tree
    samples: Callable[[str], Iterable[Sample]]  # of a split, always in the same order
    weight: float
    files: Callable[[], Iterable[str]]  # all that the samples depend on
    # For keys that are digits. It may grow as the samples are read.
    class_names: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    version: str = ""  # tells apart readings of the same files, as by other labels
    train_images: int | None = None  # these three, if they are known without reading the images
    val_images: int | None = None
    classes: int | None = None
    in_place: bool = False  # the trainer can read it without a pack


class Source(NamedTuple):
    """What a layout is recognised from."""

    place: str  # as the user gave it
    tree: Tree
    paths: list[str]  # the files near the top that are not images
    options: ReadOptions
    warnings: list[str]  # grows as shards are chosen
    named: str = ""  # if SOURCE is a file, that one of `paths`; only its own dataset is read
    has_images: bool = False

    def matching(self, pattern: str) -> list[str]:
        return [path for path in self.paths if re.search(rf"(^|/){pattern}$", path, re.IGNORECASE)]

    def shards(self, pattern: str, unsplit: str = "") -> dict[str, list[str]]:
        """Returns each split's files. In `pattern`, {} is the split's name.

        If no file is named for a split, those that match `unsplit` are the training set.
        """
        found = {split: self.matching(pattern.format(words_for(split))) for split in SPLIT_NAMES}
        if not any(self.named in group if self.named else group for group in found.values()):
            alone = (
                self.matching(unsplit) if unsplit and (self.named or not self.has_images) else []
            )
            found = {"train": alone, "validation": [], "test": []}
        if self.named:
            mine = _dataset_name(self.named)
            found = {
                s: [p for p in paths if _dataset_name(p) == mine] for s, paths in found.items()
            }
        return {
            split: self._choose_series([path for path in paths if _belongs_to(split, path)])
            for split, paths in found.items()
        }

    def _choose_series(self, shards: list[str]) -> list[str]:
        """Keeps the series of the shard that was named, or else `train` over `train_small`."""
        series = {shard: _series(shard) for shard in shards}
        if self.named in series:
            return [shard for shard in shards if series[shard] == series[self.named]]
        parsed = {each: parse_split_name(each) for each in set(series.values())}
        ranks = {each: name.rank if name else DECORATED for each, name in parsed.items()}
        best = {each for each, rank in ranks.items() if rank == min(ranks.values())}
        plain = {
            each for each in best if not any(re.match(rf"{re.escape(b)}[-_.]", each) for b in best)
        }
        return [shard for shard in shards if series[shard] in plain]

    def splits(self, pattern: str, unsplit: str = "") -> dict[str, list[str]] | None:
        """As `shards`, but returns None if there are none, and checks that they can be used."""
        found, options = self.shards(pattern, unsplit), self.options
        if not (found["train"] or (options.scoring and any(found.values()))):
            return None
        if options.labels:
            raise UsageError(f"the shards in {self.place} have labels", "leave out --labels")
        validation = choose_validation(self.place, found["validation"], found["test"], options)
        if not (validation or options.val_fraction or options.scoring):
            raise no_validation_set(self.place, bool(found["test"]))
        known = {shard for group in found.values() for shard in group}
        if unsplit and not self.named and (unread := set(self.matching(unsplit)) - known):
            self.warnings.append(f"these files are in no split, and not read: {names.some(unread)}")
        if options.scoring:
            found["train"], validation = [], validation or found["train"] or found["test"]
        for group in filter(None, (found["train"], validation)):
            _check_whole(self.tree, group)
            series = set(map(_series, group))
            if len(series) > 1:
                if all(map(has_year, series)):
                    raise several_datasets(self.tree, group)
                self.warnings.append(f"these shards are read as one set: {names.some(series)}")
        return {"train": found["train"], "validation": validation}


def choose_validation(place: str, validation: T, test: T, options: ReadOptions) -> T:
    """Returns the validation set, or for --val-on-test, the test set."""
    if options.val_on_test and not test:
        raise UsageError(f"{place} has no test set", "leave out --val-on-test")
    if (chosen := test if options.val_on_test else validation) and options.val_fraction:
        raise UsageError(f"{place} has a validation set of its own", "leave out --val-fraction")
    return chosen


def _belongs_to(split: str, path: str) -> bool:
    """True if the path names `split` last, or no split. train_val.tar belongs to none."""
    if re.search(r"train[-_.](val|test)[^/]*$", path.lower()):
        return False
    words = re.findall(r"[a-z]+", path.lower())
    parsed = list(filter(None, map(parse_split_name, words)))
    return not parsed or parsed[-1].split == split


def _series(path: str) -> str:
    """Returns what a shard's name shares with the others of its set, or else its folder's name."""
    folder, name = posixpath.split(path.lower())
    stem = ARCHIVE.sub("", name).removesuffix(".parquet")
    after = r"(?:19\d\d|20\d\d)?(?![a-z])(?:[-_.][a-z]+(?![a-z\d]))*"  # a year, and more words
    if found := re.match(rf"(.*)(?<![a-z])((?:{_ANY_SPLIT}){after})", stem):
        return re.sub(r"\d+", "", found[1]) + found[2]
    return posixpath.basename(folder)


def _dataset_name(path: str) -> str:
    """Returns what a shard's name has before its split or its number."""
    name = posixpath.basename(path).lower()
    return re.split(rf"(?<![a-z])(?:{_ANY_SPLIT})(?![a-z])|\d+(?:-of-.*|\.[a-z.]+)$", name)[0]


def _check_whole(tree: Tree, shards: list[str]) -> None:
    """Raises unless one split's `shards` are a complete set."""
    folder, *others = sorted({posixpath.dirname(shard) for shard in shards})
    if others:
        raise several_datasets(tree, [folder, *others])
    fix = "download the rest"
    totals = [int(found[1]) for shard in shards if (found := re.search(r"\d-of-(\d+)", shard))]
    if totals and len(totals) < totals[0]:
        raise UsageError(
            f"only {len(totals)} of the {totals[0]} shards like {tree.where(shards[0])} are here",
            f"{fix}; to pack just these, take -of-N out of their names",
        )
    here = set(map(posixpath.basename, shards))
    for listed in _listed_splits(tree, folder):
        if listed & here and (missing := listed - here):
            raise UsageError(
                f"{tree.where(join(folder, _INFO))} lists shards that are not here: "
                + names.some(missing),
                f"{fix}; to pack just these, move {_INFO} away",
            )


def several_datasets(tree: Tree, folders: Iterable[str]) -> UsageError:
    places = names.some({tree.where(folder) for folder in folders})
    return UsageError(f"there is more than one dataset here: {places}", "give the one you mean")


def _listed_splits(tree: Tree, folder: str) -> list[set[str]]:
    if _INFO not in tree.entries(folder).files:
        return []
    try:
        with tree.open(join(folder, _INFO)) as file:
            return [set(split["filenames"]) for split in json.load(file)["splits"].values()]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []  # another tool's file of the same name
