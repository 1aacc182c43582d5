"""A script's results. Each node lists the files that it wrote, and the lists are merged.

Nodes share no disk, so a node's copy of another's file must not count as its own.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from imagenet18.errors import Error
from imagenet18.formats.files import decode, encode

VERSION = 1
RESULTS_FOLDER = "results"  # in the run's folder
REPLACED_FOLDER = "results-replaced"  # a fetched file whose name is now a folder's, or the reverse
INCOMING = ".incoming"  # in a node's results: what the launcher sent for the next attempt


class Stamp(NamedTuple):
    """What tells one version of a file from another."""

    size: int
    modified_ns: int
    link: str = ""  # a link's target, from the root of the results


class Entry(NamedTuple):
    stamp: Stamp
    attempt: int  # in which this node last wrote it
    since: int  # the attempt in which this node first wrote it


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
    manifest = {path: Entry(Stamp(*stamp), *rest) for path, (stamp, *rest) in files.items()}
    paths = [*manifest, *(entry.stamp.link for entry in manifest.values() if entry.stamp.link)]
    if any(part in ("", "..") for path in paths for part in path.split("/")):
        raise Error("a node's list of results names a file outside its folder")
    return manifest


def current(manifests: Mapping[int, Manifest]) -> list[tuple[int, str]]:
    """Lists the nodes' files, less those that another node got a copy of and then wrote anew."""
    taken_over: dict[str, int] = {}
    for manifest in manifests.values():
        for path, entry in manifest.items():
            taken_over[path] = max(entry.since, taken_over.get(path, 0))
    return [
        (node, path)
        for node, manifest in manifests.items()
        for path, entry in manifest.items()
        if entry.attempt >= taken_over[path]
    ]


def merge(manifests: Mapping[int, Manifest], prefer: int = 0) -> dict[str, int]:
    """Chooses the files of one folder, and their nodes: first `prefer`, then the lowest."""
    winners: dict[str, int] = {}
    folders: set[str] = set()
    for node, path in sorted(current(manifests), key=lambda key: (key[0] != prefer, key)):
        parents = set(map(str, PurePosixPath(path).parents))
        if path not in winners and path not in folders and not any(p in winners for p in parents):
            winners[path] = node
            folders |= parents
    return winners


def local_folders(manifests: Mapping[int, Manifest]) -> dict[tuple[int, str], str]:
    """Places each node's current files in the run's folder. Where names clash, all are kept."""
    winners = merge(manifests)
    return {
        (node, path): RESULTS_FOLDER + ("" if winners.get(path) == node else f"-node-{node}")
        for node, path in current(manifests)
    }
