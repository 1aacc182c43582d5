"""A process shows that it is alive by locking a file that holds its id.

Unlike a bare process id, a lock cannot outlive its owner or pass to a stranger. These are POSIX
record locks: a forked child does not inherit one, and a process must not probe its own.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imagenet18.formats.files import replacing


def hold(path: Path) -> int:
    """Locks `path` until this process ends or closes the descriptor that is returned."""
    with replacing(path) as draft:  # so that nobody sees the file before it is locked
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT, 0o644)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, str(os.getpid()).encode())
    return descriptor


def holder(path: Path) -> int | None:
    """The id of the live process that holds `path`, if any."""
    try:
        with path.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return int(file.read())
    except FileNotFoundError:
        pass
    return None


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Waits for other processes to leave the same block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
