"""Checkpoint files: written atomically in the background, and read without unpickling."""

import argparse
import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from imagenet18.errors import UsageError
from imagenet18.formats.files import check_version, replacing
from imagenet18.formats.job import RESUME_FILES
from imagenet18.store.folder import duplicate
from training.checkpoint.importers import read_foreign
from training.data.names import some
from training.devices.base import MEAN, STD

VERSION = 1
FORMAT = "imagenet18"
LAST, PREVIOUS = RESUME_FILES

_FIX = "give a checkpoint, a .safetensors file, or a state_dict saved by torch.save"
_MOST_ARRAY_BYTES = 1 << 24  # room for the names of 21,000 classes


# Paths, dates and the like, which training scripts often save beside the weights.
_IGNORED_TYPES = (
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "datetime.datetime",
    "datetime.timedelta",
    "torch.torch_version.TorchVersion",
    *(f"builtins.{name}" for name in ("list", "dict", "int", "float")),  # a defaultdict's factory
)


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


class _Ignored:
    """Stands in for a value that nothing here needs, so that its own type's code never runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _Dtype:
    """Stands in for numpy.dtype. With `_Array` and `_scalar`, it makes NumPy values plain ones."""

    def __init__(self, code: object, *_: object) -> None:
        self._code = f"{code}"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._code = f"{state[1]}{self._code}"  # the byte order

    def decode(self, raw: object) -> list[Any]:
        """Returns the numbers or texts in `raw`. Other types, and large arrays, give none."""
        plain = re.fullmatch(r"[<>|][iufU][1-9]\d*", self._code)
        if not (plain and isinstance(raw, bytes) and len(raw) <= _MOST_ARRAY_BYTES):
            return []
        return list(np.frombuffer(raw, self._code).tolist())


class _Array(list[Any]):
    """Stands in for numpy.ndarray, as a flat list."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, content = state
        self.extend(content if isinstance(content, list) else dtype.decode(content))


def _scalar(dtype: _Dtype, raw: object) -> Any:
    return next(iter(dtype.decode(raw)), None)


_HARMLESS: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    (lambda *_: {}, "collections.defaultdict"),
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_Ignored, name) for name in _IGNORED_TYPES),
]


def load_tensors(raw: bytes, origin: str) -> dict[Any, Any]:
    with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
        try:
            if raw[8:9] == b"{":
                import safetensors.torch

                return dict(safetensors.torch.load(raw))
            content = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
        except ModuleNotFoundError:
            raise
        except Exception as error:
            raise UsageError(f"{origin} {_describe(raw, error)}", _FIX) from error
    with suppress(TypeError, ValueError):
        return dict(content)
    if isinstance(content, list | tuple):
        return dict(enumerate(content))
    raise UsageError(f"{origin} holds a {type(content).__name__}, and no named weights", _FIX)


def _describe(raw: bytes, error: Exception) -> str:
    """Says what a refused file holds, without loading it."""
    with suppress(Exception):  # a damaged file can raise almost anything
        if any(
            name.endswith("/constants.pkl") for name in zipfile.ZipFile(io.BytesIO(raw)).namelist()
        ):
            return "is a TorchScript program, which is never run"
        if types := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(raw)):
            return f"holds more than weights, and these are never unpickled: {some(types, 8)}"
    if "Unsupported global: GLOBAL " in str(error):  # in torch's older format
        name = str(error).partition("Unsupported global: GLOBAL ")[2].split()[0]
        return f"holds more than weights, and {name} is never unpickled"
    if "Unsupported operand 149" in str(error):  # a frame, which older protocols lack
        return "was pickled with protocol 4 or later, which torch's safe loader cannot read"
    start = raw[:60].partition(b"\n")[0].decode("latin-1").strip()
    if start and (start.isascii() and start.isprintable()):
        return f"holds text, and no weights. It begins: {start}"
    return "is damaged, cut short, or no file of weights" if raw else "is empty"
