"""File locks. A process shows that it is alive by locking a file that holds its id.

Unlike a bare process id, a lock cannot outlive its owner or be reused by another process. These
are POSIX record locks, which a forked child does not inherit.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imagenet18.formats.files import replacing

_held: dict[Path, int] = {}


def hold(path: Path) -> None:
    """Locks `path` until `release`, or until this process ends."""
    with replacing(path) as tmp:  # so that nobody sees the file before it is locked
        descriptor = os.open(tmp, os.O_RDWR | os.O_CREAT, 0o644)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, str(os.getpid()).encode())
    _held[path] = descriptor


def release(path: Path) -> None:
    path.unlink(missing_ok=True)
    os.close(_held.pop(path))


def holder(path: Path) -> int | None:
    """Returns the id of the live process that holds `path`, if any."""
    if path in _held:
        return os.getpid()  # to open and close the file would release our own lock
    try:
        with path.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return int(file.read())
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds a mutex that works across processes and threads."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
