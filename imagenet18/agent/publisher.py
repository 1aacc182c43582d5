"""Keeps a copy of this node's results in S3, where they outlive it and need no SSH to be read."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from imagenet18.errors import Error
from imagenet18.formats import events
from imagenet18.formats.job import RESUME_FILES, Job, belongs_to, log_name, state_name, stop_name
from imagenet18.store.s3 import S3Store

_INTERVAL_SECONDS = 1.5
_BYTES_PER_SECOND = 1 << 20  # a log is sent whole, so a long one is sent less often

_Identity = tuple[int, int, int]


class Publisher:
    """Text and checkpoints have a thread each, so that a slow upload never delays a heartbeat."""

    def __init__(self, job: Job, store: S3Store) -> None:
        self._job = job
        self._store = store
        self._folder = Path(job.results)
        self._sent: dict[str, _Identity] = {}
        self._due: dict[str, float] = {}
        self._text_lock = threading.Lock()
        self._checkpoint_lock = threading.Lock()
        self._closed = threading.Event()
        self.stop_requested = False

    def start(self) -> None:
        for duty in (self._keep_in_touch, self._send_checkpoints):
            threading.Thread(target=self._repeat, args=(duty,), daemon=True).start()

    def save(self) -> None:
        """Raises unless everything is now in S3."""
        self._due.clear()
        self._send_text()
        self._send_checkpoints()

    def send_state(self) -> None:
        name = state_name(self._job.node)
        with self._text_lock:
            self._store.write(name, (self._folder / name).read_bytes())

    def close(self) -> None:
        self._closed.set()

    def _repeat(self, duty: Callable[[], None]) -> None:
        complaint = None
        while not self._closed.is_set():
            try:
                duty()
            except (Error, OSError) as error:
                if complaint != (complaint := str(error)):
                    with suppress(OSError):
                        print(f"Warning: cannot publish results: {error}", flush=True)
            self._closed.wait(_INTERVAL_SECONDS)

    def _keep_in_touch(self) -> None:
        self._send_text()
        self.send_state()
        self.stop_requested |= self._store.has(stop_name(self._job.attempt))

    def _send_text(self) -> None:
        with self._text_lock:
            for path in self._mine():
                if path.suffix == ".pt" or path.name == state_name(self._job.node):
                    continue
                identity = _identity(path.stat())
                if self._sent.get(path.name) != identity and self._is_due(path.name):
                    self._store.write(path.name, content := path.read_bytes())
                    self._sent[path.name] = identity
                    self._due[path.name] = time.monotonic() + len(content) / _BYTES_PER_SECOND

    def _is_due(self, name: str) -> bool:
        return time.monotonic() >= self._due.get(name, 0)

    def _send_checkpoints(self) -> None:
        # last.pt goes last: what it replaces may be about to become previous.pt, by a cheap copy.
        with self._checkpoint_lock:
            paths = [path for path in self._mine() if path.suffix == ".pt"]
            for path in sorted(paths, key=lambda path: (path.name == "last.pt", path.name)):
                with suppress(FileNotFoundError), path.open("rb") as file:
                    identity = _identity(os.fstat(file.fileno()))
                    twins = [name for name, sent in self._sent.copy().items() if sent == identity]
                    if not twins:
                        self._store.upload(file, path.name)
                    elif path.name not in twins:
                        self._store.copy(twins[0], path.name)
                    self._sent[path.name] = identity

    def _mine(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if belongs_to(path.name, self._job.node)]


def restore(job: Job, store: S3Store) -> None:
    """Gives a new node what its predecessor saved, so that the run goes on as one."""
    wanted = (log_name(job.node), events.FILE, events.TEXT_FILE, *RESUME_FILES)
    for name in store.sizes().keys() & wanted:
        if belongs_to(name, job.node) and not Path(job.results, name).exists():
            store.download(name, Path(job.results, name))


def _identity(status: os.stat_result) -> _Identity:
    return status.st_ino, status.st_size, status.st_mtime_ns
