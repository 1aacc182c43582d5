"""Checkpoints on disk: written whole and in the background, read without unpickling anything."""

import io
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from imagenet18.errors import Error, UsageError
from imagenet18.formats.files import check_version, replacing
from imagenet18.store.folder import duplicate

VERSION = 1
FORMAT = "imagenet18"


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def save(self, content: dict[str, Any], names: Sequence[str]) -> None:
        """One content under several names. Its tensors must not change afterwards."""
        self.wait()
        self._writing = self._thread.submit(self._write, content, names)

    def wait(self) -> None:
        """Raises what the last write raised."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, content: dict[str, Any], names: Sequence[str]) -> None:
        first, *others = (self._folder / name for name in names)
        packed = io.BytesIO()  # torch.save would turn a full disk into a riddle
        torch.save({"format": FORMAT, "version": VERSION, **_on_host(content)}, packed)
        try:
            with replacing(first) as draft, draft.open("wb") as file:
                file.write(packed.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            for other in others:
                duplicate(first, other)
        except OSError as error:
            raise Error(f"cannot write {first}: {error.strerror}") from error


def read_file(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def decode_checkpoint(raw: bytes, origin: str) -> dict[str, Any]:
    """One of ours, whole. From anyone else's weights, a dict with only the `model` key."""
    content = _load(raw, origin)
    if content.get("format") == FORMAT:
        check_version(content, VERSION, origin)
        return content
    nested = [content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)]
    weights = nested[0] if nested else content
    # DistributedDataParallel and torch.compile each put a prefix on every name.
    return {"model": {_bare(str(name)): value for name, value in weights.items()}}


def _load(raw: bytes, origin: str) -> dict[str, Any]:
    try:
        if raw[8:9] == b"{":
            import safetensors.torch

            return dict(safetensors.torch.load(raw))
        with warnings.catch_warnings(action="ignore"):
            return dict(torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged file can raise almost anything
        raise UsageError(
            f"{origin} is damaged, or holds more than weights",
            "give a checkpoint, a .safetensors file, or a state_dict saved by torch.save",
        ) from error


def _bare(name: str) -> str:
    return name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    return value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
