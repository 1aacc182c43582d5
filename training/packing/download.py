"""Finds a download's files by name, and checks that its shards are one complete set."""

import json
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from imagenet18.errors import UsageError
from training.data import names
from training.data.trees import Tree, join

_INFO = "_info.json"  # timm's WebDataset downloads list their shards in it


class Download(NamedTuple):
    """What a layout is recognised from."""

    source: str
    tree: Tree
    paths: list[str]  # the files near the top that are not images

    def matching(self, pattern: str) -> list[str]:
        return [path for path in self.paths if re.search(rf"(^|/){pattern}$", path, re.IGNORECASE)]

    def splits(self, pattern: str) -> dict[str, list[str]] | None:
        """Returns each split's files, if there are any. In `pattern`, {} is the split's name."""
        found = {
            "train": self.matching(pattern.format("train")),
            "validation": self.matching(pattern.format("(val|validation)")),
        }
        if not found["train"]:
            return None
        if not found["validation"]:
            problem = f"{self.source} has {found['train'][0]} and no validation files"
            raise UsageError(problem, "download them too")
        for group in found.values():
            _check_whole(self.tree, group)
        return found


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
