"""Keeps this node's results: it restores a script's files, lists them, and uploads them all."""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from imagenet18.agent.peers import PeerFiles, Peers, serving
from imagenet18.errors import Error
from imagenet18.formats import job as names
from imagenet18.formats import outputs
from imagenet18.formats.job import Job
from imagenet18.formats.outputs import BESIDE, Baseline, Manifest, Stamp, manifest_name
from imagenet18.store import listing, open_store, results
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.store.mirror import (
    Checkpoints,
    Copy,
    is_checkpoint,
    mirror,
    move_obstacle,
    set_attributes,
)
from imagenet18.store.results import Outputs

_SCAN_SECONDS = 1
_UPLOAD_SECONDS = 1.5
_BYTES_PER_SECOND = 1 << 20  # a log is sent whole, so a long one is sent less often
_BATCH_FILES = 200  # after so many of the working folder's, the newest go first again
_BATCH_BYTES = 256 << 20


def repeat(task: Callable[[], object], what: str, pause: float, closed: threading.Event) -> None:
    """Repeats a task in a thread, and logs each new error. One that returns True has more to do."""

    def loop() -> None:
        last_error = None
        while not closed.is_set():
            has_more = False
            try:
                has_more = task() is True
            except (Error, OSError) as error:
                if str(error) != last_error:
                    with suppress(OSError):
                        print(f"Warning: cannot {what}: {error}", flush=True)
                last_error = str(error)
            closed.wait(0 if has_more else pause)

    threading.Thread(target=loop, daemon=True).start()


class ScriptFiles:
    """What a script writes on this node, in IMAGENET18_RESULTS, its working folder and `..`."""

    def __init__(self, job: Job, closed: threading.Event) -> None:
        self._job = job
        self._disk = FolderStore(Path(job.results))
        self._lock = threading.Lock()  # a scan must never see a restore half done
        self.own: Outputs | None = None  # once this node has its own files back
        self._saved: Manifest | None = None
        self._next_scan = 0.0
        repeat(self._scan_if_due, "list the script's files", _SCAN_SECONDS, closed)

    @property
    def progress(self) -> int:
        """The last attempt in which this node wrote a file."""
        entries = self.own.manifest.values() if self.own else ()
        return max((entry.attempt for entry in entries), default=0)

    def scan(self, save: bool = True) -> None:
        """Lists the files, and saves the list. An upload does without the room for that."""
        with self._lock:
            if self.own:
                self.own = self.own.rescanned()
                if save and self.own.manifest != self._saved:
                    self._save(self.own)
                    self._saved = self.own.manifest

    def restore(self, attempt: int, peers: Peers, ended: threading.Event) -> None:
        """Fills the folders with every node's newest files, and then says that it is ready.

        Each node gets its own files back, and then the others' from their agents.
        """
        job = self._job
        with self._lock:
            if ended.is_set():
                return
            held = self._recover()
            assert held[0].baseline
            restoring = replace(held[0].baseline, restoring=True)
            self._write_baseline(restoring)
            self.own, self._saved = replace(held[0], baseline=restoring), held[0].manifest
        if attempt == 1 or job.machines == 1:
            self._fill(attempt, held, {})
            return
        while peers.absent:  # only a connection tells this node its address
            if ended.wait(0.05):
                return
        with serving(self._offered(held), peers.address, job.token) as port:
            peers.say("files", attempt, [peers.address, port, [each.node for each in held]])
            while len(offers := peers.heard("files", attempt)) < job.machines:
                if ended.wait(0.05):
                    return
            sources = {
                node: PeerFiles(address, port, job.token)
                for owner, (address, port, nodes) in offers.items()
                for node in nodes
                if owner != job.node
            }
            self._fill(attempt, held, sources)
            peers.say("restored", attempt)
            while len(peers.heard("restored", attempt)) < job.machines:
                if ended.wait(0.05):
                    return

    def _scan_if_due(self) -> None:
        began = time.monotonic()
        if began >= self._next_scan:
            self.scan()
            self._next_scan = began + 20 * (time.monotonic() - began)  # a dataset takes long

    def _recover(self) -> list[Outputs]:
        """Returns this node's files; and on node 0, those of the ranks that the run has no more."""
        job, disk = self._job, self._disk
        Path(job.results, names.output_name(job.node)).mkdir(exist_ok=True)
        bucket = open_store(job.upload_to, region=job.region) if job.upload_to else None
        here = results.nodes_listed_in(disk)
        stored = results.nodes_listed_in(bucket) if bucket and job.node not in here else []
        former = [node for node in {*here, *stored} if node >= job.machines and job.node == 0]
        held = []
        for node in (job.node, *former):
            if bucket and node in stored:
                theirs = Outputs.read(bucket, node)
                sources = {path: theirs.name(path) for path in theirs.manifest}
                results.hand_on(bucket, disk, node, theirs.manifest, sources)
            found = Outputs.read(disk, node)
            held.append((self._settle(found) if node == job.node else found).rescanned())
            self._save(held[-1])
        return held

    def _settle(self, own: Outputs) -> Outputs:
        """Puts in place what was handed on: an upload has no links, no times and no `code/`."""
        folder, has_working = self._disk.path, self._job.node == 0 or not self._job.shared_folder
        if not own.baseline:  # no script has run here, so all that `code/` holds was launched
            code = Outputs(self._disk, own.node, {}, Baseline(0, has_working=has_working)).stamps()
            launched = {path: stamp for path, stamp in code.items() if outputs.is_working(path)}
            delivered = sorted(path.name for path in (folder / BESIDE).iterdir())
            baseline = Baseline(0, copies=launched, has_working=has_working, delivered=delivered)
            baseline = replace(baseline, restoring=True)
            own = replace(own, baseline=baseline)
            self._disk.write(outputs.baseline_name(own.node), baseline.encode())
        assert own.baseline
        for path, entry in own.manifest.items():
            sent = folder / results.stored_name(self._disk, own.node, path)
            copy = self._copy_to_own(path, "", entry.stamp)
            file = folder / copy.target
            if outputs.is_working(path) and os.path.lexists(sent):
                move_obstacle(folder / copy.root, file, folder / outputs.REPLACED_FOLDER)
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(sent, file)
            elif not own.baseline.restoring:
                continue
            if entry.stamp.link:
                mirror(self._disk, self._disk, [copy])
            elif file.is_file():
                set_attributes(file, entry.stamp)
        return own

    def _offered(self, held: list[Outputs]) -> dict[str, Path]:
        folder = self._disk.path
        files = {manifest_name(each.node): folder / manifest_name(each.node) for each in held}
        for each in held:
            files |= {f"{each.node}/{path}": folder / each.name(path) for path in each.manifest}
        return files

    def _fill(self, attempt: int, held: list[Outputs], sources: dict[int, PeerFiles]) -> None:
        with self._lock:
            own, manifests = held[0], {each.node: each.manifest for each in held}
            for node, source in sources.items():
                manifests[node] = outputs.decode_manifest(source.read(manifest_name(node)))
            assert own.baseline
            winners = {
                path: node
                for path, node in outputs.merge(manifests, prefer=own.node).items()
                if own.baseline.has_working or not outputs.is_working(path)
            }
            launched = self._remove_deleted(own.baseline, winners)
            for node in manifests.keys() - {own.node}:
                paths = [path for path in winners if winners[path] == node]
                local = next((each for each in held if each.node == node), None)
                copies = [
                    self._copy_to_own(
                        path,
                        local.name(path) if local else f"{node}/{path}",
                        manifests[node][path].stamp,
                    )
                    for path in paths
                ]
                mirror(self._disk if local else sources[node], self._disk, copies)
            self._begin(attempt, own, winners, launched)

    def _begin(
        self, attempt: int, own: Outputs, winners: dict[str, int], launched: dict[str, Stamp]
    ) -> None:
        """Records what the folders hold now, so that all that differs later is the script's."""
        assert own.baseline
        stamps = own.stamps()  # a disk may round the times that were set
        present = {path: node for path, node in winners.items() if path in stamps}
        mine = {
            path: own.manifest[path]._replace(stamp=stamps[path])
            for path, node in present.items()
            if node == own.node
        }
        since = {path: entry.since for path, entry in mine.items()}
        copies = {path: stamps[path] for path in present.keys() - mine.keys()}
        baseline = replace(own.baseline, attempt=attempt, since=since, restoring=False)
        baseline = replace(baseline, copies=launched | copies, received=sorted(copies))
        own = Outputs(self._disk, own.node, mine, baseline)
        self._save(own)
        self._write_baseline(baseline)
        shutil.rmtree(self._disk.path / outputs.REPLACED_FOLDER, ignore_errors=True)
        self.own, self._saved = own, mine

    def _remove_deleted(self, baseline: Baseline, winners: dict[str, int]) -> dict[str, Stamp]:
        """Removes the copies of files that their writer has deleted. Returns the launched code."""
        received = set(baseline.received)
        for path in received - winners.keys():
            copy = self._copy_to_own(path, "", baseline.copies[path])
            root = str(self._disk.path / copy.root)
            if listing.stamp(root, outputs.plain(path)) == copy.stamp:
                (self._disk.path / copy.target).unlink()
        return {path: stamp for path, stamp in baseline.copies.items() if path not in received}

    def _copy_to_own(self, path: str, source: str, stamp: Stamp) -> Copy:
        root = outputs.root_of(path, self._job.node)
        return Copy(source, f"{root}/{outputs.plain(path)}", stamp, root)

    def _save(self, files: Outputs) -> None:
        self._disk.write(manifest_name(files.node), outputs.encode_manifest(files.manifest))

    def _write_baseline(self, baseline: Baseline) -> None:
        self._disk.write(outputs.baseline_name(self._job.node), baseline.encode())


class Uploader:
    """Uploads this node's results to the run's store, where they outlive the node.

    Each kind has a thread, so that no checkpoint delays a heartbeat, and no dataset a checkpoint.
    """

    def __init__(self, job: Job, files: ScriptFiles | None, closed: threading.Event) -> None:
        assert job.upload_to
        self._job, self._files = job, files
        self._store = open_store(job.upload_to, region=job.region)
        self._disk = FolderStore(Path(job.results))
        self._texts: dict[str, tuple[int, int, int]] = {}  # the version of each that was sent
        self._due: dict[str, float] = {}
        self._checkpoints: Checkpoints = {}
        self._sent: Manifest | None = None  # a script's files in the store
        self._published: Manifest | None = None
        self._status_lock, self._manifest_lock = threading.Lock(), threading.Lock()
        self.stop_requested = False
        tasks: list[Callable[[], object]] = [self._send_texts, self._send_checkpoints]
        if files:
            tasks += [partial(self._send_outputs, kind) for kind in ("results", "working", "huge")]
        self._tasks = [partial(_alone, threading.Lock(), task) for task in tasks]
        repeat(self._exchange_status, "upload results", _UPLOAD_SECONDS, closed)
        for task in self._tasks:
            repeat(task, "upload results", _UPLOAD_SECONDS, closed)

    def flush(self) -> None:
        """Uploads all that the store lacks, but for the status."""
        self._due.clear()
        tasks: list[Callable[[], object]] = list(self._tasks)
        if self._files:
            tasks.insert(0, partial(self._files.scan, save=False))
        errors = []
        for task in tasks:
            try:
                while task() is True:
                    pass
            except (Error, OSError) as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def send_status(self) -> None:
        name = names.state_name(self._job.node)
        with self._status_lock:
            self._store.write(name, self._disk.read(name))

    def _exchange_status(self) -> None:
        self.send_status()
        self.stop_requested |= self._store.has(self._job.stop_file)

    def _send_texts(self) -> None:
        for name in self._own_names():
            if is_checkpoint(name) or name == names.state_name(self._job.node):
                continue
            status = (self._disk.path / name).stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if self._texts.get(name) != version and time.monotonic() >= self._due.get(name, 0):
                self._store.write(name, self._disk.read(name))  # whole, though it may be growing
                self._texts[name] = version
                self._due[name] = time.monotonic() + status.st_size / _BYTES_PER_SECOND

    def _send_checkpoints(self) -> None:
        copies = [Copy(name, name) for name in self._own_names() if is_checkpoint(name)]
        mirror(self._disk, self._store, copies, checkpoints=self._checkpoints)

    def _send_outputs(self, kind: str) -> bool:
        """Uploads a batch of one kind of a script's files. Returns whether there are more."""
        own = self._files.own if self._files else None
        if not own:
            return False
        with self._manifest_lock:
            if self._sent is None:
                if self._store.has(manifest_name(own.node)):  # S3 denies a node a missing key
                    self._published = Outputs.read(self._store, own.node).manifest
                self._sent = dict(self._published or {})
            sent = self._sent
        pending = [
            path
            for path, entry in own.manifest.items()
            if _kind(path, entry.stamp) == kind and sent.get(path) != entry
        ]
        batch = pending if kind == "results" else _newest(pending, own.manifest)
        paths = {
            results.stored_copy(self._store, own.node, p, own.name(p), own.manifest[p].stamp): p
            for p in batch
        }
        done: list[Copy] = []
        try:
            mirror(self._disk, self._store, paths, done.append)
        finally:
            self._publish(own, {paths[copy]: own.manifest[paths[copy]] for copy in list(done)})
        return bool(done) and len(batch) < len(pending)

    def _publish(self, own: Outputs, uploaded: Manifest) -> None:
        with self._manifest_lock:
            assert self._sent is not None and self._files
            self._sent.update(uploaded)
            now = (self._files.own or own).manifest
            # A deleted checkpoint stays listed until its successor is there.
            lacking = {outputs.is_working(path) for path in now.keys() - self._sent.keys()}
            for path in self._sent.keys() - now.keys():
                if outputs.is_working(path) not in lacking:
                    del self._sent[path]
            if self._sent != self._published:
                self._store.write(manifest_name(own.node), outputs.encode_manifest(self._sent))
                self._published = dict(self._sent)

    def _own_names(self) -> list[str]:
        own = [path.name for path in self._disk.path.iterdir()]
        return results.in_order(name for name in own if names.belongs_to(name, self._job.node))


def download_inherited(job: Job) -> None:
    """Downloads what this node goes on from: its predecessor's log, checkpoints and any weights."""
    if not job.upload_to:
        return
    store: Store = open_store(job.upload_to, region=job.region)
    weights = Path(names.INITIAL_WEIGHTS)
    if job.needs_weights and job.node == 0 and not weights.exists():
        store.download(weights.name, weights)
    disk = FolderStore(Path(job.results))
    wanted = (store.sizes().keys() & names.inherited_names(job.node)) - disk.sizes().keys()
    mirror(store, disk, [Copy(name, name) for name in wanted])


def _kind(path: str, stamp: Stamp) -> str:
    if not outputs.is_working(path):
        return "results"
    return "huge" if stamp.size > outputs.UNASKED_BYTES else "working"


def _newest(paths: list[str], manifest: Manifest) -> list[str]:
    batch, room = [], _BATCH_BYTES
    for path in sorted(paths, key=lambda path: -manifest[path].stamp.modified_ns)[:_BATCH_FILES]:
        if room > 0:
            batch.append(path)
            room -= manifest[path].stamp.size
    return batch


def _alone(lock: threading.Lock, task: Callable[[], object]) -> object:
    with lock:
        return task()
