"""Checkpoint files: written atomically in the background, and read without unpickling."""

import io
import os
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from imagenet18.errors import UsageError
from imagenet18.formats.files import check_version, replacing
from imagenet18.formats.job import RESUME_FILES
from imagenet18.store.folder import duplicate
from training.checkpoint.foreign import read_foreign
from training.checkpoint.unpickle import load_tensors
from training.devices.base import MEAN, STD

VERSION = 1
FORMAT = "imagenet18"
LAST, PREVIOUS = RESUME_FILES


class BackgroundWriter:
    """Runs one write at a time in a thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        self._writing = self._thread.submit(write)

    def wait(self) -> None:
        """Waits for the last write, and raises what it raised."""
        if writing := self._writing:
            self._writing = None
            writing.result()


def write_checkpoint(content: dict[str, Any], folder: Path, names: Sequence[str]) -> None:
    """Writes one checkpoint under several names. last.pt is last, so a resume finds them all."""
    staged = folder / ".new.pt"
    write_tensors({"format": FORMAT, "version": VERSION, **content}, staged)
    for name in sorted(names, key=lambda name: name == LAST):
        if name == LAST and (folder / LAST).exists():
            duplicate(folder / LAST, folder / PREVIOUS)
        duplicate(staged, folder / name)
    staged.unlink()


def write_tensors(content: dict[Any, Any], path: Path) -> None:
    with replacing(path) as tmp, tmp.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # how torch passes on a full disk
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        file.flush()
        os.fsync(file.fileno())


def read_file(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def is_intact(raw: bytes) -> bool:
    """Verifies the archive's checksums, which torch.load does not."""
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged file can raise almost anything
        return False


def decode_checkpoint(raw: bytes, origin: str) -> dict[str, Any]:
    """Returns a checkpoint's content. Another program's has `model`, and little else."""
    content = load_tensors(raw, origin)
    if content.get("format") != FORMAT:
        return read_foreign(content, origin)
    check_version(content, VERSION, origin)
    if not is_intact(raw):
        raise UsageError(f"{origin} is damaged: its checksums do not match", f"try {PREVIOUS}")
    return upgrade(content)


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that 845be47's checkpoints lack. It had only SGD, and stored its `momentum`."""
    defaults: dict[str, Any] = {"optimizer": "sgd", "ema": 0.0, "size": None}
    defaults |= {"mean": MEAN, "std": STD}
    if momentum := content.get("momentum"):
        defaults["optimizer_state"] = {name: {"momentum_buffer": m} for name, m in momentum.items()}
    return defaults | content
