"""A store in a folder of this computer."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from imagenet18.formats.files import replacing
from imagenet18.store import listing
from imagenet18.store.base import FileInfo, MissingError, Store

_STALE_RETRIES = 5


@dataclass(frozen=True)
class FolderStore(Store):
    path: Path
    is_disk = True

    def walk(self, deep: bool = True, folder: str = "") -> Iterator[FileInfo]:
        """Lists regular files. It follows links, except those that lead back to a parent."""
        here = self.path / folder
        for path in sorted(here.iterdir()) if here.is_dir() else []:
            try:
                if path.is_file():
                    status = path.stat()
                    yield FileInfo(folder + path.name, status.st_size, status.st_mtime)
                elif deep and not any(path.samefile(parent) for parent in path.parents):
                    yield from self.walk(deep, f"{folder}{path.name}/")
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise

    def stamps(self, folder: str, skipped: Sequence[str] = ()) -> dict[str, listing.Stamp]:
        return listing.stamps(str(self.path / folder), skipped)

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        """Tries again if another NFS client has just replaced the file."""
        tries = 0
        while True:
            try:
                with (self.path / name).open("rb") as file:
                    file.seek(offset)
                    return file.read(limit)
            except (FileNotFoundError, NotADirectoryError):
                return b""
            except OSError as error:
                if error.errno != errno.ESTALE or (tries := tries + 1) > _STALE_RETRIES:
                    raise
                time.sleep(0.1)

    def read_into(self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None) -> None:
        if not (self.path / name).is_file():
            raise MissingError(f"{self.path / name} does not exist")
        with (self.path / name).open("rb") as file:
            shutil.copyfileobj(file, sink)

    def upload(self, source: IO[bytes], name: str) -> None:
        with replacing(self.path / name) as tmp, tmp.open("wb") as file:
            shutil.copyfileobj(source, file)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def copy(self, name: str, new_name: str) -> None:
        duplicate(self.path / name, self.path / new_name)

    def download(self, name: str, destination: Path) -> None:
        if "/" in name or not (self.path / name).is_file():  # a script may change a file in place
            super().download(name, destination)
        else:
            duplicate(self.path / name, destination)


def duplicate(source: Path, destination: Path) -> None:
    """Copies a file. A checkpoint is hard-linked, since it is never changed in place."""
    with replacing(destination) as tmp:
        if source.suffix == ".pt":
            with suppress(OSError):  # another disk, or one without hard links
                os.link(source, tmp)
                return
        shutil.copy(source, tmp)
