"""File locks. A process shows that it is alive by locking a file that holds its id.

Unlike a bare process id, a lock cannot outlive its owner or be reused by another process. These
are POSIX record locks, which a forked child does not inherit. Where a file system has no locks,
as Lustre often has not, a file on this computer's own disk is locked instead.
"""

import errno
import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from imagenet18.formats.files import replacing

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_held: dict[Path, int] = {}


def hold(path: Path) -> None:
    """Locks `path` until `release`, or until this process ends."""
    with replacing(path) as tmp:  # so that nobody sees the file before it is locked
        descriptor = os.open(tmp, os.O_RDWR | os.O_CREAT, 0o644)
        os.write(descriptor, str(os.getpid()).encode())
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            os.close(descriptor)
            local = _local_file(path, error)
            hold(local)
            descriptor = _held.pop(local)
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
            except OSError as error:
                return holder(_local_file(path, error))
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


def signal_holder(path: Path, number: int) -> bool:
    """Signals the process that holds `path`, but only if it is ours and runs on this host.

    On a shared disk the id may be that of another host's process, and so a stranger's here.
    """
    pid = holder(path)
    if not pid or not _has_open(pid, path):
        return False
    with suppress(ProcessLookupError):
        os.kill(pid, number)
    return True


def _has_open(pid: int, path: Path) -> bool:
    if sys.platform != "linux":
        listing = subprocess.run(["lsof", "-t", "--", path], capture_output=True)
        return b"%d" % pid in listing.stdout.split()
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.samefile(path) or descriptor.readlink() == _stand_in(path):
                    return True
    return False


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds a mutex that works across processes and threads."""
    with path.open("ab") as file, ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            stack.enter_context(exclusive(_local_file(path, error)))
        yield


@contextmanager
def first_alone(path: Path) -> Iterator[None]:
    """Lets the first comer work alone, and then all who waited for it at once."""
    with path.open("a+b") as file, ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(file, fcntl.LOCK_SH)
        except OSError as error:
            stack.enter_context(first_alone(_local_file(path, error)))
        yield


def _local_file(path: Path, error: OSError) -> Path:
    """Returns the file to lock in place of `path`, or raises `error` if that would not help."""
    folder = _stand_in(path).parent
    if error.errno not in _UNSUPPORTED or path.parent == folder:
        raise error
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return _stand_in(path)


def _stand_in(path: Path) -> Path:
    folder = Path(f"/tmp/imagenet18-locks-{os.getuid()}")  # $TMPDIR may be shared, or per login
    return folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
