"""The interface to a flat set of files."""

from pathlib import Path
from typing import IO, Protocol


class Store(Protocol):
    def sizes(self) -> dict[str, int]:
        """Every file's name and length. Hidden files are drafts, and are left out."""

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        """Nothing if the file does not exist, or ends before `offset`."""

    def write(self, name: str, content: bytes) -> None: ...

    def upload(self, source: IO[bytes], name: str) -> None: ...

    def download(self, name: str, destination: Path) -> None:
        """Leaves the whole file at `destination`, or nothing."""
