"""A script's results. Each node lists the files that it wrote, and the lists are merged.

Nodes share no disk, so a node's copy of another's file must not count as its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

from imagenet18.errors import Error
from imagenet18.formats.files import decode, encode

VERSION = 1
RESULTS_FOLDER = "results"  # in the run's folder
INCOMING = ".incoming"  # in a node's results: what the launcher sent for the next attempt


class Entry(NamedTuple):
    size: int
    modified_ns: int
    attempt: int  # in which it was last written


Manifest = dict[str, Entry]


def folder_name(node: int) -> str:
    return f"output-{node}"


def manifest_name(node: int) -> str:
    return f"output-{node}.json"


def node_of(name: str) -> int | None:
    """Returns the node that a file is the manifest of, if it is one."""
    number = name.removeprefix("output-").removesuffix(".json")
    return int(number) if number.isdecimal() and name == manifest_name(int(number)) else None


def encode_manifest(manifest: Manifest) -> bytes:
    return encode({"files": manifest}, VERSION)


def decode_manifest(raw: bytes) -> Manifest:
    files = decode(raw, VERSION, "a node's list of results")["files"] if raw else {}
    if any(part in ("", "..") for path in files for part in path.split("/")):
        raise Error("a node's list of results names a file outside its folder")
    return {path: Entry(*entry) for path, entry in files.items()}


def merge(manifests: Mapping[int, Manifest], prefer: int = 0) -> dict[str, int]:
    """Chooses each path's node: that of the latest attempt, then `prefer`, then the lowest."""
    ranked = sorted(
        (entry.attempt, node == prefer, -node, path)
        for node, manifest in manifests.items()
        for path, entry in manifest.items()
    )
    return {path: -negated for _, _, negated, path in ranked}


def local_names(manifests: Mapping[int, Manifest]) -> dict[tuple[int, str], str]:
    """Places each node's current files in the run's folder. Where names clash, all are kept."""
    winners = merge(manifests)
    names = {}
    for node, manifest in manifests.items():
        for path, entry in manifest.items():
            if winners[path] == node:
                names[node, path] = f"{RESULTS_FOLDER}/{path}"
            elif entry.attempt == manifests[winners[path]][path].attempt:
                names[node, path] = f"{RESULTS_FOLDER}-node-{node}/{path}"
    return names
