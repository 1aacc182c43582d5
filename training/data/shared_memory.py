"""Memory that several processes share, as files in /dev/shm."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from imagenet18.errors import Error

FOLDER = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())


def exhausted(detail: str) -> Error:
    return Error(
        f"{FOLDER} is out of room: {detail}",
        "enlarge it (in Docker, --shm-size=16g or --ipc=host), or lower --workers, "
        "or pass --cache off",
    )


def reserve(size: int) -> Path:
    """Creates a file and allocates its pages now. A later shortage would be a SIGBUS."""
    descriptor, name = tempfile.mkstemp(prefix="imagenet18-", dir=FOLDER)
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        Path(name).unlink()
        free = shutil.disk_usage(FOLDER).free
        raise exhausted(
            f"a rank's batches need {size >> 20} MiB, and {free >> 20} are free"
        ) from error
    finally:
        os.close(descriptor)
    return Path(name)


def room() -> int:
    """Returns the bytes that fit in /dev/shm without evicting anything from memory."""
    limits = [shutil.disk_usage(FOLDER).free]
    with suppress(OSError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        limits.append(1024 * next(int(line.split()[1]) for line in lines if "MemAvailable" in line))
    for container in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", container).read_text()))
    return min(limits)
