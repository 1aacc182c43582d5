"""The interface of a store. Names are relative, with '/' between folders."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar, NamedTuple

from imagenet18.errors import Error
from imagenet18.formats.files import replacing
from imagenet18.store import listing


class MissingError(Error):
    """The file, or the store itself, does not exist."""


class FileInfo(NamedTuple):
    name: str
    size: int
    modified: float
    version: str = ""  # changes with the content, where the store can tell


class Store(ABC):
    is_disk: ClassVar[bool] = False  # it has links, exact times, and a parent folder

    @abstractmethod
    def walk(self, deep: bool = True) -> Iterator[FileInfo]:
        """Lists the files; with `deep`, those in folders too."""

    @abstractmethod
    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        """Returns nothing if the file does not exist, or ends before `offset`."""

    @abstractmethod
    def read_into(self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None) -> None:
        """Copies a whole file to `sink`, or raises MissingError."""

    @abstractmethod
    def upload(self, source: IO[bytes], name: str) -> None:
        """Writes a file atomically."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    def stamps(self, folder: str, skipped: Sequence[str] = ()) -> dict[str, listing.Stamp]:
        """Lists a folder of a disk, as `listing.stamps` does."""
        raise NotImplementedError

    def sizes(self) -> dict[str, int]:
        """Returns the size of each top-level file that is not hidden."""
        return {file.name: file.size for file in self.walk(deep=False) if file.name[0] != "."}

    def find(self, name: str) -> list[FileInfo]:
        """Returns a list with that file, or an empty one."""
        return [file for file in self.walk(deep=False) if file.name == name]

    def has(self, name: str) -> bool:
        return bool(self.find(name))

    def write(self, name: str, content: bytes) -> None:
        self.upload(io.BytesIO(content), name)

    def put(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            self.upload(file, name)

    def copy(self, name: str, new_name: str) -> None:
        self.write(new_name, self.read(name))

    def download(self, name: str, destination: Path) -> None:
        with replacing(destination) as tmp, tmp.open("wb") as file:
            self.read_into(name, file, None)
