"""A store in a folder of this computer."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from imagenet18.formats.files import atomic_write, replacing

# These are only ever replaced, never changed in place, so a second name is as good as a copy.
_IMMUTABLE = (".pt",)


@dataclass(frozen=True)
class FolderStore:
    path: Path

    def sizes(self) -> dict[str, int]:
        found = {}
        for file in self.path.glob("[!.]*"):
            with suppress(FileNotFoundError):
                if file.is_file():
                    found[file.name] = file.stat().st_size
        return found

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(offset)
                return file.read(limit)
        except FileNotFoundError:
            return b""

    def write(self, name: str, content: bytes) -> None:
        atomic_write(self.path / name, content)

    def upload(self, source: IO[bytes], name: str) -> None:
        with replacing(self.path / name) as draft, draft.open("wb") as file:
            shutil.copyfileobj(source, file)

    def remove(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def download(self, name: str, destination: Path) -> None:
        duplicate(self.path / name, destination)


def duplicate(source: Path, destination: Path) -> None:
    with replacing(destination) as draft:
        if source.suffix in _IMMUTABLE:
            with suppress(OSError):  # another disk, or one without hard links
                os.link(source, draft)
                return
        shutil.copy(source, draft)
