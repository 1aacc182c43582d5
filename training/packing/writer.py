"""Writes a pack, a volume at a time, so that a killed job loses one volume at most.

A volume is one shard for each resolution. Once they are stored it gets a receipt, which holds its
rows of the index. At the end the receipts become the indexes, and the manifest comes last of all.
"""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imagenet18.errors import UsageError
from imagenet18.formats import locks, pack
from imagenet18.store import is_url, open_store
from imagenet18.store.base import FileInfo, MissingError, Store
from training.data.names import is_litter
from training.data.packed import INDEX
from training.packing.encoding import Encoded

_PACK_FILE = re.compile(r"(train|validation)-(full|\d+)(\.index|-\d{5}\.shard)")
_SCRATCH = ".imagenet18-scratch"
_NAME_BYTES = 40  # of a file's name: enough to put each class's images in the order of their names


@dataclass
class Volume:
    taken: int = 0  # samples, the damaged ones too
    weight: float = 0
    damaged: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # what a row's label means, within this volume
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    # A row for each image, and a column for each resolution.
    rows: NDArray[np.void] = field(default_factory=lambda: np.zeros((0, 0), INDEX))
    names: NDArray[np.bytes_] = field(default_factory=lambda: np.zeros(0, f"S{_NAME_BYTES}"))


class Destination:
    """A folder or an S3 prefix that a pack is being written to."""

    def __init__(self, place: str, store: Store, scratch: Path) -> None:
        self.place = place
        self.store = store
        self._scratch = scratch
        self._mover = ThreadPoolExecutor(max_workers=1)
        self._moving: Future[None] | None = None

    @property
    def remote(self) -> bool:
        return is_url(self.place)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._scratch).free

    def read(self, name: str) -> bytes:
        """Returns b"" for a missing file, whose read S3 may deny to a role with only a prefix."""
        return self.store.read(name) if not self.remote or self._find(name) else b""

    def begun(self) -> float:
        """Returns when the pack that is here was begun or finished, or 0 if there is none."""
        found = self._find(pack.FILE) or self._find(pack.UNFINISHED)
        return found[0].modified if found else 0

    def holds_only_a_pack(self) -> bool:
        names = set(self.store.sizes()) if self._find(pack.FILE) else set()
        return len(names) > 1 and all(map(_PACK_FILE.fullmatch, names - {pack.FILE}))

    def reopen(self, fingerprint: str) -> None:
        """Turns a damaged pack back into an unfinished one."""
        self.store.write(pack.UNFINISHED, fingerprint.encode())
        self.store.remove([pack.FILE])

    def begin(self, fingerprints: list[str]) -> None:
        """Raises unless DEST is empty, or holds an unfinished pack with one of the fingerprints."""
        if theirs := self.read(pack.UNFINISHED).decode(errors="replace"):
            taken = theirs not in fingerprints
        elif self.remote:
            taken = any(file.name[0] != "." for file in self.store.walk())
        else:
            taken = any(not is_litter(path.name) for path in Path(self.place).iterdir())
        if taken:
            what = "an unfinished pack of other data or options" if theirs else "other files"
            raise UsageError(f"{self.place} holds {what}", "give an empty DEST, or empty this one")
        self.store.write(pack.UNFINISHED, fingerprints[0].encode())

    def _find(self, name: str) -> list[FileInfo]:
        try:
            return self.store.find(name)
        except MissingError as error:
            raise UsageError(error.problem, "create the bucket first") from error

    def stored_volumes(self, split: str) -> list[Volume]:
        volumes: list[Volume] = []
        sizes = self.store.sizes()
        while raw := self.read(_receipt_name(split, len(volumes))):
            with np.load(io.BytesIO(raw)) as saved:
                about = json.loads(saved["about"].tobytes())
                volume = Volume(**about, rows=saved["rows"], names=saved["names"])
            if any(sizes.get(name) != file["bytes"] for name, file in volume.files.items()):
                break
            volumes.append(volume)
        return volumes

    def write_volume(
        self, split: str, number: int, resolutions: list[str], images: Iterable[Encoded]
    ) -> Volume:
        """Stores a volume in the background, while the next one is made."""
        volume = Volume()
        rows = []
        names = []
        labels: dict[str, int] = {}
        shards = [pack.shard_name(split, resolution, number) for resolution in resolutions]
        sums = [hashlib.sha256() for _ in shards]
        with ExitStack() as stack:
            files = [stack.enter_context((self._scratch / shard).open("wb")) for shard in shards]
            for sample, records, damage in images:
                volume.taken += 1
                volume.weight += sample.weight
                if damage:
                    volume.damaged.append(damage)
                    continue
                label = labels.setdefault(sample.key, len(labels))
                names.append(sample.name.rpartition("/")[2].encode(errors="replace")[:_NAME_BYTES])
                for file, checksum, record in zip(files, sums, records, strict=True):
                    data, kind, width, height = record
                    rows.append((number, len(data), width, height, label, kind, file.tell()))
                    file.write(data)
                    checksum.update(data)
            for shard, file, checksum in zip(shards, files, sums, strict=True):
                volume.files[shard] = {"bytes": file.tell(), "sha256": checksum.hexdigest()}
                file.flush()
                os.fsync(file.fileno())
        volume.keys = list(labels)
        volume.rows = np.array(rows, INDEX).reshape(len(names), len(resolutions))
        volume.names = np.array(names, f"S{_NAME_BYTES}")
        if volume.taken:
            self.wait()
            receipt = _receipt_name(split, number)
            self._moving = self._mover.submit(self._store_volume, volume, receipt)
        return volume

    def wait(self) -> None:
        if self._moving:
            self._moving.result()

    def write_index(self, name: str, index: NDArray[np.void]) -> dict[str, Any]:
        file = io.BytesIO()
        np.save(file, index)
        self.store.write(name, file.getvalue())
        return {"bytes": file.tell(), "sha256": hashlib.sha256(file.getbuffer()).hexdigest()}

    def complete(self, manifest: pack.Manifest, volumes: dict[str, list[Volume]]) -> None:
        self.store.write(pack.FILE, manifest.encode())
        receipts = [
            _receipt_name(split, n) for split in volumes for n in range(len(volumes[split]))
        ]
        self.store.remove([*receipts, pack.UNFINISHED])

    def _store_volume(self, volume: Volume, receipt: str) -> None:
        for name in volume.files:
            if self.remote:
                with (self._scratch / name).open("rb") as file:
                    self.store.upload(file, name)
                (self._scratch / name).unlink()
            else:
                (self._scratch / name).replace(Path(self.place, name))
        about = {key: value for key, value in vars(volume).items() if key not in ("rows", "names")}
        saved = io.BytesIO()
        np.savez(
            saved,
            about=np.frombuffer(json.dumps(about).encode(), np.uint8),
            rows=volume.rows,
            names=volume.names,
        )
        self.store.write(receipt, saved.getvalue())


@contextmanager
def writing_to(place: str, profile: str | None) -> Iterator[Destination]:
    with ExitStack() as stack:
        if is_url(place):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="imagenet18-")))
        else:
            scratch, lock = Path(place, _SCRATCH), Path(place, ".packing.lock")
            if locks.holder(lock):
                raise UsageError(f"another command is packing into {place}")
            try:
                locks.hold(lock)
            except OSError as error:
                why = "it is a file" if Path(place).is_file() else error.strerror
                raise UsageError(
                    f"cannot write in {place}: {why}", "give a folder as DEST"
                ) from error
            stack.callback(locks.release, lock)
            scratch.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, scratch)
        destination = Destination(place, open_store(place, profile), scratch)
        try:
            yield destination
        finally:
            destination.wait()


def _receipt_name(split: str, number: int) -> str:
    return f".receipt-{split}-{number:05}"
