"""Restores, lists and uploads what a script writes in IMAGENET18_RESULTS on this node."""

import json
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from imagenet18.errors import Error
from imagenet18.formats import outputs
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import NodeJob
from imagenet18.formats.outputs import Entry, Manifest, folder_name, manifest_name
from imagenet18.store import open_store
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_RESTORED = Path("restored.json")  # the attempt, and the copies of other nodes' files
_SCAN_SECONDS = 1
_SMALL_BYTES = 8 << 20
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
        sent = {path: entry for path, entry in manifest.items() if self._sent.get(path) == entry}
        for path in manifest.keys() - sent.keys():
            with suppress(FileNotFoundError), (_folder(self._job) / path).open("rb") as file:
                before = _stamp(os.fstat(file.fileno()))
                if not final and before[0] > _SMALL_BYTES:
                    time.sleep(0.5)  # half a checkpoint must not replace a whole one
                if final or before == _stamp(os.fstat(file.fileno())):
                    store.upload(file, f"{folder_name(node)}/{path}")
                    sent[path] = Entry(*before, manifest[path].attempt)
        if sent.keys() != manifest.keys():  # an old checkpoint stays until its successor is there
            sent = self._sent | sent
        if sent != self._sent:
            store.write(manifest_name(node), outputs.encode_manifest(sent))
            self._sent = sent


def scan(job: NodeJob) -> int:
    """Updates the manifest. Returns the last attempt in which this node wrote a file."""
    with _scanning, suppress(OSError):
        if _is_restored(job):
            copies = json.loads(_RESTORED.read_bytes())["copies"]
            before, manifest = _own_manifest(job), {}
            for path, stamp in _stamps(job).items():
                if path in before and before[path][:2] == stamp:
                    manifest[path] = before[path]
                elif copies.get(path) != list(stamp):
                    manifest[path] = Entry(*stamp, job.attempt)
            if manifest != before:
                _save(job, manifest)
            return _latest(manifest)
    return 0


def _restore(job: NodeJob) -> None:
    """Fills the folder with the newest version of every node's files."""
    incoming, folder = Path(job.results, outputs.INCOMING), _folder(job)
    folder.mkdir(parents=True, exist_ok=True)
    store = open_store(job.upload_to or str(incoming), region=job.region)
    manifests = _stored_manifests(store)
    if _latest(own := _own_manifest(job)) >= _latest(manifests.get(job.node, {})):
        manifests[job.node] = own  # the store's copy may be older than this disk's
    winners, present = outputs.merge(manifests, prefer=job.node), _stamps(job)
    for path, node in winners.items():
        entry = manifests[node][path]
        if present.get(path) != entry[:2]:
            store.download(f"{folder_name(node)}/{path}", folder / path)
            os.utime(folder / path, ns=(entry.modified_ns, entry.modified_ns))
    earlier = json.loads(_RESTORED.read_bytes())["copies"] if _RESTORED.exists() else {}
    for path in earlier.keys() - winners.keys():  # the node that wrote it has deleted it
        if earlier[path] == list(present.get(path, ())):
            (folder / path).unlink()
    stamps = _stamps(job)
    mine = {path for path, node in winners.items() if node == job.node}
    _save(job, {path: Entry(*stamps[path], manifests[job.node][path].attempt) for path in mine})
    copies = {path: stamps[path] for path in winners.keys() - mine}
    atomic_write(_RESTORED, json.dumps({"attempt": job.attempt, "copies": copies}).encode())
    shutil.rmtree(incoming, ignore_errors=True)


def _is_restored(job: NodeJob) -> bool:
    """Before that, a listing would miss files, and replace a complete manifest."""
    return _RESTORED.exists() and json.loads(_RESTORED.read_bytes())["attempt"] == job.attempt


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


def _stamps(job: NodeJob) -> dict[str, tuple[int, int]]:
    stamps = {}
    for parent, _, names in os.walk(folder := _folder(job)):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    stamps[path.relative_to(folder).as_posix()] = _stamp(path.stat())
    return stamps


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
