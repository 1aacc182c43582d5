"""Says which of a run's files go where: from its nodes to this computer, and on to other nodes.

The trainer's files are known by their names, and a script's by the lists in `formats/outputs.py`.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from imagenet18.errors import UnreachableError
from imagenet18.formats import job as names
from imagenet18.formats import outputs
from imagenet18.formats.outputs import (
    BESIDE,
    WORKING,
    Baseline,
    File,
    Manifest,
    Stamp,
    manifest_name,
)
from imagenet18.formats.states import NodeStatus
from imagenet18.parallel import in_parallel
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.store.mirror import Copy, holds, identify, is_checkpoint, mirror, move_obstacle

_LONGEST_KEY_BYTES = 700  # S3 allows 1,024, with the run's prefix


def stored_name(store: Store, node: int, path: str) -> str:
    """Names a script's file in a store, or on a disk where no script is working on it."""
    folder = names.output_name(node)
    if outputs.is_working(path):
        folder = f"{outputs.place_of(path)}-{node}"
    path = outputs.plain(path)
    if not store.is_disk and len(path.encode(errors="backslashreplace")) > _LONGEST_KEY_BYTES:
        return f"{folder}.long/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    return f"{folder}/{path}"


def stored_copy(store: Store, node: int, path: str, source: str, stamp: Stamp) -> Copy:
    target = stored_name(store, node, path)
    return Copy(source, target, stamp, root=target.partition("/")[0])


@dataclass(frozen=True)
class Outputs:
    """The files of one node's script, in that node's results or in a store."""

    store: Store
    node: int
    manifest: Manifest
    baseline: Baseline | None = None  # only where the script has run

    @classmethod
    def read(cls, store: Store, node: int) -> "Outputs":
        manifest = outputs.decode_manifest(store.read(manifest_name(node)))
        raw = store.read(outputs.baseline_name(node)) if store.is_disk else b""
        if raw:
            return cls(store, node, manifest, Baseline.decode(raw, has_working=node == 0))
        if store.is_disk and store.has(names.state_name(node)):
            raw = store.read("../restored.json")  # where 902c1a1 kept it, on a disk of one node's
        return cls(store, node, manifest, Baseline.decode(raw, has_working=True) if raw else None)

    def name(self, path: str) -> str:
        is_in_place = self.baseline and self.baseline.has_working and outputs.is_working(path)
        return path if is_in_place else stored_name(self.store, self.node, path)

    def stamps(self) -> dict[str, Stamp]:
        """Looks at what the folders hold now."""
        found = self.store.stamps(names.output_name(self.node))
        if self.baseline and self.baseline.has_working:
            working = self.store.stamps(WORKING, outputs.CACHES)
            found |= {WORKING + path: stamp for path, stamp in working.items()}
            if self.baseline.delivered is not None:
                beside = self.store.stamps(BESIDE, self.baseline.skipped_beside())
                found |= {BESIDE + path: stamp for path, stamp in beside.items()}
        return {path: Stamp(*stamp) for path, stamp in found.items()}

    def rescanned(self) -> "Outputs":
        """Lists the files anew, since a list lags behind them, or may not fit a full disk."""
        if not self.baseline or self.baseline.restoring:
            return self
        manifest = outputs.updated(self.manifest, self.baseline, self.stamps())
        return Outputs(self.store, self.node, manifest, self.baseline)


class Shortfall(NamedTuple):
    """What a fetch has left where it was."""

    missed: dict[int, UnreachableError]  # the nodes that did not answer
    waiting: dict[File, int]  # the sizes of the files that come only if asked for
    absent: list[File]  # listed, and then not found


def fetch_results(
    folder: Path,
    stores: Mapping[int, Store],
    optional: Collection[int] = (),
    everything: bool = False,
    skip: str = "",
) -> Shortfall:
    """Brings each rank's files home from its store. The `optional` ranks may be unreachable."""
    home, missed = FolderStore(folder), dict[int, UnreachableError]()
    stores = {rank: store for rank, store in stores.items() if store != home}

    def list_files(store: Store) -> dict[str, int]:
        try:
            return store.sizes()
        except UnreachableError as error:
            ranks = [rank for rank in stores if stores[rank] == store]
            if not set(ranks) <= set(optional):
                raise
            missed.update(dict.fromkeys(ranks, error))
            return {}

    def fetch_named(rank: int) -> dict[str, int]:
        listed = listings[stores[rank]].items()
        own = {name: size for name, size in listed if names.belongs_to(name, rank) and name != skip}
        _fetch_named(stores[rank], home, own)
        return own

    distinct = list(dict.fromkeys(stores.values()))
    listings = dict(zip(distinct, in_parallel(list_files, distinct), strict=True))
    fetched = dict(zip(stores, in_parallel(fetch_named, stores), strict=True))
    if fetched.get(1) and "last.pt" not in fetched.get(0, {}):
        _fetch_replica(stores[1], home, but=fetched.get(0, {}))
    scripted = [rank for rank in stores if manifest_name(rank) in listings[stores[rank]]]
    found = in_parallel(lambda rank: Outputs.read(stores[rank], rank).rescanned(), scripted)
    return _fetch_outputs(found, home, everything)._replace(missed=missed)


def _fetch_named(store: Store, home: FolderStore, sizes: dict[str, int], prefix: str = "") -> None:
    here = home.sizes() if any(map(is_checkpoint, sizes)) else {}
    held = {name: identify(home, name, size) for name, size in here.items() if is_checkpoint(name)}
    copies = [Copy(prefix + name, name, size=sizes[name]) for name in in_order(sizes)]
    mirror(store, home, copies, checkpoints=held)


def _fetch_replica(store: Store, home: FolderStore, but: Collection[str]) -> None:
    prefix = f"{names.REPLICA_FOLDER}/"
    if store.read(prefix + names.HISTORY_FILES[0], limit=1):
        sizes = {f.name.removeprefix(prefix): f.size for f in store.walk() if prefix in f.name}
        wanted = [n for n in sizes if names.belongs_to(n, 0) and "/" not in n and n not in but]
        _fetch_named(store, home, {name: sizes[name] for name in wanted}, prefix)


def in_order(files: Iterable[str]) -> list[str]:
    """Puts last.pt last, so that a target's old one can first be copied to previous.pt."""
    return sorted(files, key=lambda name: (name == "last.pt", name))


def _fetch_outputs(found: list[Outputs], home: FolderStore, everything: bool) -> Shortfall:
    before = _manifests(home)
    manifests = before | {each.node: each.manifest for each in found}
    folders = outputs.home_folders(manifests)
    _make_way(home.path, before, folders)
    unasked = set() if everything else outputs.waiting(manifests)
    left = Shortfall({}, {}, [])
    for each in found:
        copies, done = {}, set[Copy]()
        for path, entry in each.manifest.items():
            root = folders.get((each.node, path))
            if not root:  # another node has written it anew
                continue
            copy = Copy(each.name(path), f"{root}/{outputs.plain(path)}", entry.stamp, root)
            was_listed = before.get(each.node, {}).get(path) == entry
            if holds(home.path, copy) or (was_listed and _was_edited(home.path, copy)):
                continue
            if (each.node, path) in unasked:
                left.waiting[each.node, path] = entry.stamp.size
            else:
                copies[copy] = each.node, path
        mirror(each.store, home, copies, done.add)
        if not (each.baseline and each.baseline.restoring):  # or they may not be in place yet
            left.absent.extend(copies[copy] for copy in copies.keys() - done)
        home.write(manifest_name(each.node), outputs.encode_manifest(each.manifest))
    return left


def _was_edited(home: Path, copy: Copy) -> bool:
    """Whether the user has changed a file since it was fetched."""
    file = home / copy.target
    if not copy.stamp or copy.stamp.link or not file.is_file():
        return False
    return file.stat().st_mtime_ns > copy.stamp.modified_ns


def _make_way(home: Path, before: dict[int, Manifest], folders: dict[File, str]) -> None:
    """Moves the fetched files whose place has changed, since another node has one of that name."""
    moved = [
        (file, old, folders[file])
        for file, old in outputs.home_folders(before).items()
        if folders.get(file, old) != old
    ]
    for (node, path), old, new in sorted(moved, key=lambda m: m[2] == outputs.RESULTS_FOLDER):
        stamp, name = before[node][path].stamp, outputs.plain(path)
        if holds(home, Copy("", f"{old}/{name}", stamp, old)):
            move_obstacle(home / new, home / new / name, home / outputs.REPLACED_FOLDER)
            (home / new / name).parent.mkdir(parents=True, exist_ok=True)
            (home / old / name).replace(home / new / name)


def send_named(folder: Path, store: Store, files: Iterable[str]) -> None:
    """Sends those of the trainer's files that this computer has."""
    mirror(FolderStore(folder), store, [Copy(name, name) for name in files])


def send_outputs(folder: Path, store: Store, nodes: Iterable[int]) -> None:
    """Sends what these nodes' scripts wrote, less any file that the user has deleted here."""
    home = FolderStore(folder)
    manifests = _manifests(home)
    folders = outputs.home_folders(manifests)
    for node in manifests.keys() & set(nodes):
        places = {
            path: f"{folders[node, path]}/{outputs.plain(path)}"
            for path in manifests[node]
            if (node, path) in folders
        }
        here = {path: name for path, name in places.items() if os.path.lexists(folder / name)}
        if stale := Outputs.read(store, node).baseline:  # the run has been here before
            store.write(outputs.baseline_name(node), replace(stale, restoring=True).encode())
        hand_on(home, store, node, manifests[node], here)


def hand_on(
    source: Store, target: Store, node: int, manifest: Manifest, sources: Mapping[str, str]
) -> None:
    """Copies the files of a node's list that `sources` names, and then a list of just those."""
    copies = {
        stored_copy(target, node, path, name, manifest[path].stamp): path
        for path, name in sources.items()
    }
    done: list[Copy] = []
    mirror(source, target, copies, done.append)
    arrived = {copies[copy]: manifest[copies[copy]] for copy in done}
    target.write(manifest_name(node), outputs.encode_manifest(arrived))


def read_status(store: Store, node: int) -> NodeStatus | None:
    raw = store.read(names.state_name(node))
    return NodeStatus.decode(raw) if raw else None


def read_statuses(store: Store, machines: int) -> list[NodeStatus | None]:
    """Returns the last status of each node that shares a store."""
    store.sizes()  # on NFS, a listing drops the cached answer that a file does not exist
    return [read_status(store, node) for node in range(machines)]


def nodes_listed_in(store: Store) -> list[int]:
    return outputs.listed_nodes(store.sizes())


def _manifests(store: Store) -> dict[int, Manifest]:
    nodes = nodes_listed_in(store)
    return {node: outputs.decode_manifest(store.read(manifest_name(node))) for node in nodes}
