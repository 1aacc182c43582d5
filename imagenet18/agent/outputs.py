"""Restores, lists and uploads what a script writes in IMAGENET18_RESULTS on this node."""

import json
import os
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import outputs
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import NodeJob
from imagenet18.formats.outputs import Entry, Manifest, Stamp, folder_name, manifest_name
from imagenet18.store import open_store
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.store.output_files import move_obstacle, place, stamp_of

_SCAN_SECONDS = 1
_SMALL_BYTES = 8 << 20
_GONE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_scanning = threading.Lock()


class OutputTracker:
    """Restores the results in a thread, and then keeps the node's manifest up to date."""

    def __init__(self, job: NodeJob) -> None:
        self.ready = False
        self._problem: str | None = None
        threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def problem(self) -> str | None:
        return self._problem

    def _run(self, job: NodeJob) -> None:
        try:
            _restore(job)
        except (Error, OSError) as error:
            self._problem = f"the script's results could not be restored: {error}"
            return
        self.ready = True
        while True:
            time.sleep(_SCAN_SECONDS)
            scan(job)


class OutputUploader:
    def __init__(self, job: NodeJob, store: Store) -> None:
        self._job, self._store = job, store
        self._sent: Manifest | None = None

    def upload(self, final: bool) -> None:
        """Uploads the files that have changed, and then the manifest of those in the store."""
        node, store = self._job.node, self._store
        if not _is_restored(self._job):
            return
        if self._sent is None:
            self._sent = _stored_manifests(store).get(node, {})
        manifest = _own_manifest(self._job)
        sent = {
            path: entry
            for path, entry in manifest.items()
            if entry.stamp.link or self._sent.get(path) == entry
        }
        for path in manifest.keys() - sent.keys():
            with suppress(*_GONE), (_folder(self._job) / path).open("rb") as file:
                before = _stamp(os.fstat(file.fileno()))
                if not final and before.size > _SMALL_BYTES:
                    time.sleep(0.5)  # half a checkpoint must not replace a whole one
                if final or before == _stamp(os.fstat(file.fileno())):
                    store.upload(file, f"{folder_name(node)}/{path}")
                    sent[path] = manifest[path]._replace(stamp=before)
        if sent.keys() != manifest.keys():  # an old checkpoint stays until its successor is there
            sent = self._sent | sent
        if sent != self._sent:
            store.write(manifest_name(node), outputs.encode_manifest(sent))
            self._sent = sent


def scan(job: NodeJob) -> int:
    """Updates the manifest. Returns the last attempt in which this node wrote a file."""
    with _scanning, suppress(OSError):
        if _is_restored(job):
            restored = _restored(job)
            before, manifest = _own_manifest(job), {}
            for path, stamp in _stamps(job).items():
                if path in before and before[path].stamp == stamp:
                    manifest[path] = before[path]
                elif restored["copies"].get(path) != list(stamp):
                    since = restored["since"].get(path, job.attempt)
                    manifest[path] = Entry(stamp, job.attempt, since)
            if manifest != before:
                _save(job, manifest)
            return _latest(manifest)
    return 0


def scan_all(job: NodeJob) -> None:
    """Updates every manifest in a shared folder, since a lost node's lags behind its files."""
    for node in _stored_manifests(FolderStore(Path(job.results))):
        other = replace(job, node=node)
        scan(replace(other, attempt=_restored(other).get("attempt", 0)))


def _restore(job: NodeJob) -> None:
    """Fills the folder with the newest version of every node's files."""
    incoming, folder = Path(job.results, outputs.INCOMING), _folder(job)
    folder.mkdir(parents=True, exist_ok=True)
    store = open_store(job.upload_to or str(incoming), region=job.region)
    if job.shares_results:
        store, incoming = FolderStore(Path(job.results)), Path(f"{incoming}-{job.node}")
    manifests = _stored_manifests(store)
    if _latest(own := _own_manifest(job)) >= _latest(manifests.get(job.node, {})):
        manifests[job.node] = own  # the store's copy may be older than this disk's
    winners = outputs.merge(manifests, prefer=job.node)
    earlier = _restored(job).get("copies", {})
    for path in earlier.keys() - winners.keys():  # the node that wrote it has deleted it
        if Stamp(*earlier[path]) == stamp_of(folder, path):
            (folder / path).unlink()
    for path, node in winners.items():
        move_obstacle(folder, path, incoming / "replaced")
        place(store, f"{folder_name(node)}/{path}", folder, path, manifests[node][path].stamp)
    stamps = _stamps(job)  # a disk may round the times that were set
    mine = {
        path: manifests[node][path]._replace(stamp=stamps[path])
        for path, node in winners.items()
        if node == job.node and path in stamps
    }
    _save(job, mine)
    restored = {
        "attempt": job.attempt,
        "since": {path: entry.since for path, entry in mine.items()},
        "copies": {path: stamps[path] for path in (winners.keys() & stamps.keys()) - mine.keys()},
    }
    atomic_write(_restored_file(job), json.dumps(restored).encode())
    shutil.rmtree(incoming, ignore_errors=True)


def _is_restored(job: NodeJob) -> bool:
    """Whether this attempt's restore has finished. Until then, the folder may lack files."""
    return _restored(job).get("attempt") == job.attempt


def _restored(job: NodeJob) -> dict[str, Any]:
    """Returns the last restore's attempt, this node's files, and its copies of others'."""
    return json.loads(path.read_bytes()) if (path := _restored_file(job)).exists() else {}


def _restored_file(job: NodeJob) -> Path:
    shared = Path(job.results, f".restored-{job.node}.json")  # the next attempt has other nodes
    return shared if job.shares_results else Path("restored.json")


def _stored_manifests(store: Store) -> dict[int, Manifest]:
    nodes = (node for node in map(outputs.node_of, store.sizes()) if node is not None)
    return {node: outputs.decode_manifest(store.read(manifest_name(node))) for node in nodes}


def _own_manifest(job: NodeJob) -> Manifest:
    return outputs.decode_manifest(FolderStore(Path(job.results)).read(manifest_name(job.node)))


def _save(job: NodeJob, manifest: Manifest) -> None:
    atomic_write(Path(job.results, manifest_name(job.node)), outputs.encode_manifest(manifest))


def _latest(manifest: Manifest) -> int:
    return max((entry.attempt for entry in manifest.values()), default=0)


def _folder(job: NodeJob) -> Path:
    return Path(job.results, folder_name(job.node))


def _stamps(job: NodeJob) -> dict[str, Stamp]:
    paths = [
        Path(parent, name).relative_to(_folder(job)).as_posix()
        for parent, folders, files in os.walk(_folder(job))
        for name in folders + files  # a link to a folder is among the folders
    ]
    return {path: stamp for path in paths if (stamp := stamp_of(_folder(job), path))}


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns)
