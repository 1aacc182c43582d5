"""Uploads this node's results to the run's artifact store, where they outlive the node."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent import lease
from imagenet18.agent.outputs import OutputUploader
from imagenet18.errors import Error
from imagenet18.formats.job import NodeJob, belongs_to, inherited_names, state_name
from imagenet18.formats.states import NodeState, NodeStatus
from imagenet18.store import open_store

GRACE_SECONDS = 900  # how long to retry a store that refuses the results
_TRIES_BEFORE_REPORTING = 2  # then the launcher is told to fetch from the node
_INTERVAL_SECONDS = 1.5
_BYTES_PER_SECOND = 1 << 20  # a log is sent whole, so a long one is sent less often


class ResultUploader:
    """Uploads text and checkpoints in a thread each, so that no upload delays a heartbeat."""

    def __init__(self, job: NodeJob, url: str) -> None:
        self._job = job
        self._store = open_store(url, region=job.region)
        self._outputs = OutputUploader(job, self._store)
        self._folder = Path(job.results)
        self._sent: dict[str, tuple[int, int, int]] = {}
        self._due: dict[str, float] = {}
        self._text_lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self.stop_requested = False
        for task in (self._sync, self._send_checkpoints):
            threading.Thread(target=self._repeat, args=(task,), daemon=True).start()

    def finish(self, outcome: NodeStatus, write_status: Callable[[NodeStatus], None]) -> bool:
        """Uploads everything, and the outcome last, since its reader may release the machines."""
        give_up, tries = time.monotonic() + GRACE_SECONDS, 0
        lease.extend(self._job, GRACE_SECONDS)
        while time.monotonic() < give_up:
            try:
                self._send_all(write_status if tries < _TRIES_BEFORE_REPORTING else None)
                write_status(outcome)
                self._send_status()
                self._closed.set()
                return True
            except (Error, OSError) as error:
                tries += 1
                if tries >= _TRIES_BEFORE_REPORTING:
                    note = f"its results could not be uploaded: {error}"
                    write_status(replace(outcome, unsaved=True, note=note))
                time.sleep(min(tries, 15))
        return False

    def _send_all(self, write_status: Callable[[NodeStatus], None] | None) -> None:
        done = threading.Event()

        def send_heartbeats() -> None:
            while write_status and not done.wait(1):
                write_status(NodeStatus(NodeState.SAVING, time.time()))
                lease.extend(self._job, GRACE_SECONDS)

        (heartbeats := threading.Thread(target=send_heartbeats)).start()
        try:
            self._due.clear()
            self._send_text()
            self._send_checkpoints(final=True)
        finally:
            done.set()
            heartbeats.join()

    def _repeat(self, task: Callable[[], None]) -> None:
        last_error = None
        while not self._closed.is_set():
            try:
                task()
            except (Error, OSError) as error:
                if last_error != (last_error := str(error)):
                    with suppress(OSError):
                        print(f"Warning: cannot upload results: {error}", flush=True)
            self._closed.wait(_INTERVAL_SECONDS)

    def _sync(self) -> None:
        self._send_text()
        self._send_status()
        self.stop_requested |= self._store.has(self._job.stop_file)

    def _send_status(self) -> None:
        name = state_name(self._job.node)
        with self._text_lock:
            self._store.write(name, (self._folder / name).read_bytes())

    def _send_text(self) -> None:
        with self._text_lock:
            for path in self._own_files():
                if path.suffix == ".pt" or path.name == state_name(self._job.node):
                    continue
                identity, now = _identity(path.stat()), time.monotonic()
                if self._sent.get(path.name) != identity and now >= self._due.get(path.name, 0):
                    self._store.write(path.name, content := path.read_bytes())
                    self._sent[path.name] = identity
                    self._due[path.name] = time.monotonic() + len(content) / _BYTES_PER_SECOND

    def _send_checkpoints(self, final: bool = False) -> None:
        # last.pt goes last, so that its old content can be copied to previous.pt in the store.
        with self._checkpoint_lock:
            self._outputs.upload(final)
            paths = [path for path in self._own_files() if path.suffix == ".pt"]
            for path in sorted(paths, key=lambda path: (path.name == "last.pt", path.name)):
                with suppress(FileNotFoundError), path.open("rb") as file:
                    identity = _identity(os.fstat(file.fileno()))
                    links = [name for name, sent in self._sent.copy().items() if sent == identity]
                    if not links:
                        self._store.upload(file, path.name)
                    elif path.name not in links:
                        self._store.copy(links[0], path.name)
                    self._sent[path.name] = identity

    def _own_files(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if belongs_to(path.name, self._job.node)]


def restore(job: NodeJob, url: str) -> None:
    """Downloads the log and checkpoints that this node's predecessor uploaded."""
    store = open_store(url, region=job.region)
    for name in store.sizes().keys() & inherited_names(job.node):
        if not Path(job.results, name).exists():
            store.download(name, Path(job.results, name))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
