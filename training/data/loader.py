"""Loads batches from their specs. One stream serves a whole run, so no epoch waits for workers.

Workers draw each batch straight into a ring of shared memory. Batches come back in the order
they were asked for, and none depends on which worker drew it. There is no torch here.
"""

import gc
import math
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np

from imagenet18.errors import Error
from imagenet18.signals import die_with_parent
from training.data.batches import BatchSpec
from training.data.source import Images, Integers, Part, Pixels

Batch = tuple[Any, Pixels, Integers]  # its spec, NHWC pixels, labels

_AHEAD = 2  # batches for each worker
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"

SHARED_FOLDER = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())


def load(
    parts: Mapping[Part, Images], specs: Iterable[BatchSpec], workers: int, usual: int, largest: int
) -> Generator[Batch, None, None]:
    """Yields batches, each valid until the next. `usual` and `largest` are sizes in bytes."""
    if not workers:
        buffer = np.empty(largest, np.uint8)
        for spec in specs:
            yield spec, _draw(parts, spec, buffer, 0), parts[spec.part].labels[spec.indices]
        return

    pool = WorkerPool(parts, workers, max((_AHEAD * workers + 2) * usual, 3 * largest))
    try:
        for spec in specs:
            while not pool.submit(spec):
                yield pool.collect()
        while pool.pending:
            yield pool.collect()
    finally:
        pool.close()


def most_workers(usual: int, room: int) -> int:
    """Returns how many workers' batches of `usual` bytes fit in `room` bytes."""
    return (room // usual - 2) // _AHEAD


def batch_bytes(spec: BatchSpec) -> int:
    return math.prod(spec.shape)


class WorkerPool:
    def __init__(self, parts: Mapping[Part, Images], workers: int, capacity: int) -> None:
        self._parts = parts
        self._workers: deque[tuple[BaseProcess, Connection]] = deque()
        self.pending: deque[tuple[BatchSpec, int, BaseProcess, Connection]] = deque()
        self._head = 0
        path = reserve_shared(capacity)
        try:
            self._ring = _map(path)
            context: Any = multiprocessing.get_context(_START_METHOD)
            for _ in range(workers):
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(parts, path, theirs), daemon=True)
                process.start()
                theirs.close()
                self._workers.append((process, ours))
            for process, pipe in self._workers:
                _wait_for_worker(process, pipe)
        finally:
            path.unlink()  # everyone has it mapped, and now no crash can leave it behind

    def submit(self, spec: BatchSpec) -> bool:
        """Queues a batch. Returns False if enough are pending, or the ring is full."""
        size = batch_bytes(spec)
        offset = self._head if self._head + size <= len(self._ring) else 0
        if len(self.pending) > _AHEAD * len(self._workers) or any(
            offset < start + batch_bytes(other) and start < offset + size
            for other, start, _, _ in self.pending
        ):
            return False
        self._workers.rotate(-1)
        process, pipe = self._workers[0]
        with suppress(OSError):  # `collect` will say how it died
            pipe.send((spec, offset))
        self.pending.append((spec, offset, process, pipe))
        self._head = offset + size
        return True

    def collect(self) -> Batch:
        spec, offset, process, pipe = self.pending.popleft()
        _wait_for_worker(process, pipe)
        labels = self._parts[spec.part].labels[spec.indices]
        return spec, _view(self._ring, spec, offset), labels

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()


def _wait_for_worker(process: BaseProcess, pipe: Connection) -> None:
    try:
        trouble = pipe.recv()
    except (EOFError, OSError):
        process.join()
        if process.exitcode == -signal.SIGBUS:
            raise out_of_shared_memory("a loader met a bus error") from None
        raise RuntimeError(f"a loader process died, with status {process.exitcode}") from None
    if trouble:
        raise trouble


def _work(parts: Mapping[Part, Images], path: Path, pipe: Connection) -> None:
    gc.freeze()  # a forked process cannot free its parent's CUDA tensors
    die_with_parent()
    # torchrun signals a rank's whole process group, and the rank needs a few more batches to stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ring = _map(path)
    pipe.send(None)
    while True:
        spec, offset = pipe.recv()
        try:
            _draw(parts, spec, ring, offset)
            pipe.send(None)
        except Error as error:
            pipe.send(error)
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"in a loader: {type(error).__name__}: {error}"))


def _draw(parts: Mapping[Part, Images], spec: BatchSpec, ring: Pixels, offset: int) -> Pixels:
    images = parts[spec.part]
    pixels = _view(ring, spec, offset)
    images.render(spec.indices, spec.crops(images.sizes(spec.indices)), pixels)
    return pixels


def _view(ring: Pixels, spec: BatchSpec, offset: int) -> Pixels:
    return ring[offset : offset + batch_bytes(spec)].reshape(spec.shape)


def _map(path: Path) -> Pixels:
    return np.asarray(np.memmap(path, np.uint8, "r+"))


def out_of_shared_memory(detail: str) -> Error:
    return Error(
        f"{SHARED_FOLDER} is out of room: {detail}",
        "enlarge it (in Docker, --shm-size=16g or --ipc=host), or lower --workers, "
        "or pass --cache off",
    )


def reserve_shared(size: int) -> Path:
    """Creates a file and allocates its pages now. A later shortage would be a SIGBUS."""
    descriptor, name = tempfile.mkstemp(prefix="imagenet18-", dir=SHARED_FOLDER)
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        Path(name).unlink()
        free = shutil.disk_usage(SHARED_FOLDER).free
        raise out_of_shared_memory(
            f"a rank's batches need {size >> 20} MiB, and {free >> 20} are free"
        ) from error
    finally:
        os.close(descriptor)
    return Path(name)


def shared_room() -> int:
    """Returns the bytes that fit in /dev/shm without evicting anything from memory."""
    limits = [shutil.disk_usage(SHARED_FOLDER).free]
    with suppress(OSError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        limits.append(1024 * next(int(line.split()[1]) for line in lines if "MemAvailable" in line))
    for container in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", container).read_text()))
    return min(limits)
