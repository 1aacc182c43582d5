"""Files and folders, read in place: on a disk or in S3. `packing.archives` has archives."""

import errno
import io
import os
import posixpath
import stat
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from imagenet18.errors import UsageError
from imagenet18.store import open_store
from training.data import names

_PROBE_DEPTH, _PROBE_WIDTH = 4, 20
_S3_READ_BYTES = 8 << 20


class Entries(NamedTuple):
    """A folder's entries, sorted, without hidden and system files."""

    folders: list[str]
    files: list[str]
    dangling: list[str]  # the files that are links to nowhere


class Tree(Protocol):
    """Paths are relative and joined by '/'; the top is ''. Any process may read, also a fork."""

    def entries(self, folder: str) -> Entries: ...

    def open(self, path: str) -> IO[bytes]: ...

    def stamp(self, path: str) -> tuple[int, int]:
        """Returns a file's size, and a number that changes when it does."""

    def where(self, path: str) -> str:
        """Returns the full location of a path, for messages."""


def join(*parts: str) -> str:
    return posixpath.join(*parts).rstrip("/")


def has_images(tree: Tree, folder: str, depth: int = 0) -> bool:
    """Looks in a folder, and in the first few folders below it."""
    entries = tree.entries(folder)
    below = entries.folders[:_PROBE_WIDTH] if depth < _PROBE_DEPTH else []
    return any(map(names.is_image, entries.files)) or any(
        has_images(tree, join(folder, name), depth + 1) for name in below
    )


@dataclass(frozen=True)
class Disk:
    root: Path

    def entries(self, folder: str) -> Entries:
        try:
            with os.scandir(self.root / folder) as found:
                listed = list(found)
            links = [entry for entry in listed if entry.is_symlink()]
            dangling = {link.name for link in links if not os.path.exists(link)}  # noqa: PTH110
            return _sorted(
                ((each.name, each.name not in dangling and each.is_dir()) for each in listed),
                dangling,
            )
        except OSError as error:
            raise UsageError(f"cannot read {self.where(folder)}: {error.strerror}") from error

    def open(self, path: str) -> IO[bytes]:
        if not stat.S_ISREG((self.root / path).stat().st_mode):  # a FIFO's open would never return
            raise OSError(errno.EINVAL, "not a regular file")
        file = (self.root / path).open("rb", buffering=0)
        size = os.fstat(file.fileno()).st_size
        return _seekable(
            lambda offset, count: os.pread(file.fileno(), count, offset), size, 1 << 16, file.close
        )

    def stamp(self, path: str) -> tuple[int, int]:
        try:
            status = (self.root / path).stat()
        except FileNotFoundError:
            return 0, 0  # a broken link, which will be named as damaged
        return status.st_size, status.st_mtime_ns

    def where(self, path: str) -> str:
        return str(self.root / path)


class Listed:
    """A tree that comes as one flat list of files."""

    def __init__(
        self, name: str, stamps: dict[str, tuple[int, int]], dangling: Collection[str] = ()
    ) -> None:
        self._name, self._stamps, self._dangling = name, stamps, dangling
        self._children: dict[str, dict[str, bool]] = {"": {}}
        for path in stamps:
            is_folder = False
            while path:
                path, _, child = path.rpartition("/")
                self._children.setdefault(path, {})[child] = is_folder
                is_folder = True

    def entries(self, folder: str) -> Entries:
        inside = self._children[folder]
        return _sorted(inside.items(), {n for n in inside if join(folder, n) in self._dangling})

    def stamp(self, path: str) -> tuple[int, int]:
        return self._stamps[path]

    def where(self, path: str) -> str:
        return join(self._name, path)


class Bucket(Listed):
    def __init__(self, url: str, profile: str | None) -> None:
        self._profile = profile
        files = list(open_store(url, profile).walk())
        self.modified = max((file.modified for file in files), default=0)
        versions = {file.name: f"{file.version or file.modified}".encode() for file in files}
        super().__init__(url, {f.name: (f.size, zlib.crc32(versions[f.name])) for f in files})

    def open(self, path: str) -> IO[bytes]:
        def read(offset: int, count: int) -> bytes:
            return open_store(self._name, self._profile).read(path, offset, count)

        return _seekable(read, self._stamps[path][0], _S3_READ_BYTES)


def _sorted(found: Iterable[tuple[str, bool]], dangling: set[str]) -> Entries:
    kept = sorted(entry for entry in found if not names.is_litter(entry[0]))
    files = [name for name, is_folder in kept if not is_folder]
    return Entries(
        [n for n, is_folder in kept if is_folder], files, [n for n in files if n in dangling]
    )


def _seekable(
    read: Callable[[int, int], bytes],
    size: int,
    buffer: int,
    close: Callable[[], None] = lambda: None,
) -> IO[bytes]:
    return io.BufferedReader(_Ranges(read, size, close), max(1, min(size, buffer)))


class _Ranges(io.RawIOBase):
    """A file whose position is this process's own, unlike a descriptor's after a fork."""

    def __init__(
        self, read: Callable[[int, int], bytes], size: int, close: Callable[[], None]
    ) -> None:
        self._read = read
        self._size = size
        self._close = close
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._close()
        super().close()

    def _take(self, count: int) -> bytes:
        count = min(count, self._size - self._position)
        data = self._read(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data
