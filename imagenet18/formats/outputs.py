"""A script's files. Each node lists those that it wrote, and the lists are merged.

Nodes share no disk, so a node's copy of another's file must not count as its own. A path in a list
is one in IMAGENET18_RESULTS; after WORKING, one in the script's working folder; and after BESIDE,
one in the node's folder, which the script reaches as `..`.
"""

import glob
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from imagenet18.errors import Error
from imagenet18.formats import job as names
from imagenet18.formats.files import decode, encode, known_fields

VERSION = 1
RESULTS_FOLDER = "results"  # in the run's folder
REPLACED_FOLDER = "results-replaced"  # a fetched file whose name is now a folder's, or the reverse
BESIDE = "../"  # which leads from a node's results to its folder
WORKING = f"{BESIDE}{names.CODE_FOLDER}/"
_PREFIXES = {"working": WORKING, "beside": BESIDE, "files": ""}  # by their keys in a stored list
_HOME_ORDER = ("files", "working", "beside")  # of their claims to a name in RESULTS_FOLDER
# What the launcher, the agent and Slurm may add to a node's folder after the script has started.
_LATER_IN_FOLDER = (
    *(names.CODE_FOLDER, names.CODE_FILE, names.PACKAGES_LINK, names.PIP_LINK, names.CACHE_LINK),
    *(names.WORKERS_FOLDER, names.IMPORT_SECONDS_FILE, names.EFA_FOLDER, names.PREFETCH_LOCK),
    *(".*.part", "job-[0-9]*.sh", "job-[0-9]*.ids", "job-[0-9]*.starts", "slurm-[0-9]*.out"),
)
CACHES = ("__pycache__", ".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache")  # are left out
# So much of the working folders comes home unasked. The rest may be a dataset.
UNASKED_BYTES, UNASKED_FILES = 2 * 10**9, 10_000


class Stamp(NamedTuple):
    """What tells one version of a file from another."""

    size: int
    modified_ns: int
    link: str = ""  # a link's target, from the root of its folder
    executable: bool = False


class Entry(NamedTuple):
    stamp: Stamp
    attempt: int  # in which this node last wrote it
    since: int  # the attempt in which this node first wrote it


Manifest = dict[str, Entry]
File = tuple[int, str]  # a node, and a path in its list


@dataclass(frozen=True)
class Baseline:
    """What a node's folders held as an attempt began, which tells what the script wrote since."""

    attempt: int
    since: dict[str, int] = field(default_factory=dict)  # of the node's own files
    copies: dict[str, Stamp] = field(default_factory=dict)  # other nodes' files, and the code
    received: list[str] = field(default_factory=list)  # those of the copies that are other nodes'
    has_working: bool = True  # False if node 0 has the same working folder, and lists it
    restoring: bool = False  # the folders are being filled, so only the node's list is exact
    delivered: list[str] | None = None  # the names in the node's folder before any script ran

    def skipped_beside(self) -> list[str]:
        """Returns the patterns of what is in the node's folder and is no script's."""
        ours = [*map(glob.escape, self.delivered or ()), *_LATER_IN_FOLDER]
        return [*CACHES, *(f"/{pattern}" for pattern in ours)]

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def decode(cls, raw: bytes, has_working: bool) -> Self:
        # 902c1a1 did not list working folders, so its come home whole.
        content: dict[str, Any] = {"has_working": has_working}
        content |= known_fields(cls, json.loads(raw))
        content["copies"] = {path: Stamp(*stamp) for path, stamp in content["copies"].items()}
        content.setdefault("received", list(content["copies"]))
        return cls(**content)


def manifest_name(node: int) -> str:
    return f"output-{node}.json"


def baseline_name(node: int) -> str:
    return f".restored-{node}.json"


def listed_nodes(files: Iterable[str]) -> list[int]:
    """Returns the nodes whose manifests are among these files."""
    numbers = {name: name.removeprefix("output-").removesuffix(".json") for name in files}
    nodes = {name: int(number) for name, number in numbers.items() if number.isdecimal()}
    return sorted(node for name, node in nodes.items() if name == manifest_name(node))


def encode_manifest(manifest: Manifest) -> bytes:
    content: dict[str, Manifest] = {key: {} for key in _PREFIXES}
    for path, entry in manifest.items():
        content[place_of(path)][plain(path)] = entry
    return encode(content, VERSION)


def decode_manifest(raw: bytes) -> Manifest:
    content = decode(raw, VERSION, "a node's list of results") if raw else {}
    manifest = {}
    for key, prefix in _PREFIXES.items():
        for path, (fields, *attempts) in content.get(key, {}).items():
            stamp = Stamp(*fields)
            if {"", ".."} & {*path.split("/"), *(stamp.link or ".").split("/")}:
                raise Error("a node's list of results names a file outside its folder")
            manifest[prefix + path] = Entry(stamp, *attempts)
    return manifest


def place_of(path: str) -> str:
    """Returns which folder a path is in, as its key in a stored list."""
    return next(key for key, prefix in _PREFIXES.items() if path.startswith(prefix))


def is_working(path: str) -> bool:
    """True in the working folder, and beside it."""
    return path.startswith(BESIDE)


def root_of(path: str, node: int) -> str:
    """Returns the folder that a path starts from, relative to the node's results."""
    return _PREFIXES[place_of(path)].removesuffix("/") or names.output_name(node)


def plain(path: str) -> str:
    """Returns a path from the root of its own folder."""
    return path.removeprefix(_PREFIXES[place_of(path)])


def updated(manifest: Manifest, baseline: Baseline, stamps: Mapping[str, Stamp]) -> Manifest:
    """Returns a node's list for what its folders hold now."""
    new = {}
    for path, stamp in stamps.items():
        if path in manifest and manifest[path].stamp == stamp:
            new[path] = manifest[path]
        elif baseline.copies.get(path) != stamp:
            new[path] = Entry(stamp, baseline.attempt, baseline.since.get(path, baseline.attempt))
    return new


def current(manifests: Mapping[int, Manifest]) -> list[File]:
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
    """Chooses the files of one node, and whose they are: first `prefer`'s, then the lowest's."""
    files = sorted(current(manifests), key=lambda file: (file[0] != prefer, file))
    return {path: node for node, path in _without_clashes({file: file[1] for file in files})}


def home_folders(manifests: Mapping[int, Manifest]) -> dict[File, str]:
    """Places each node's current files in the run's folder. Where names clash, all are kept."""
    ranks = {file: _HOME_ORDER.index(place_of(file[1])) for file in current(manifests)}
    files = sorted(ranks, key=lambda file: (ranks[file], file))
    folders = {
        (node, path): f"{place_of(path) if is_working(path) else RESULTS_FOLDER}-node-{node}"
        for node, path in files
    }
    winners = _without_clashes({file: plain(file[1]) for file in files})
    return folders | dict.fromkeys(winners, RESULTS_FOLDER)


def waiting(manifests: Mapping[int, Manifest]) -> set[File]:
    """Returns the working folders' files that come home only if asked for. The newest fit first."""
    stamps = {file: manifests[file[0]][file[1]].stamp for file in current(manifests)}
    working = [file for file in stamps if is_working(file[1]) and not stamps[file].link]
    room, count, left = UNASKED_BYTES, 0, set()
    for file in sorted(working, key=lambda file: (-stamps[file].modified_ns, file)):
        if stamps[file].size <= room and count < UNASKED_FILES:
            room -= stamps[file].size
            count += 1
        else:
            left.add(file)
    return left


def _without_clashes(paths: Mapping[File, str]) -> list[File]:
    """Keeps each file whose path no earlier one needs, as a file or as a folder."""
    kept, files, folders = [], set[str](), set[str]()
    for file, path in paths.items():
        parents = set(map(str, PurePosixPath(path).parents))
        if path not in files and path not in folders and not parents & files:
            kept.append(file)
            files.add(path)
            folders |= parents
    return kept
