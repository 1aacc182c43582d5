"""Copies files between a folder of this computer and any store: results, and datasets."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import pack
from imagenet18.formats.files import replacing
from imagenet18.formats.outputs import REPLACED_FOLDER, Stamp
from imagenet18.parallel import in_parallel
from imagenet18.store import listing
from imagenet18.store.base import MissingError, Store
from imagenet18.store.folder import FolderStore
from imagenet18.text import plural

_GONE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_SMALL_BYTES = 8 << 20
_SETTLING_SECONDS = 0.5
_ZIP_DIRECTORY_BYTES = 1 << 16

# Each of a target's checkpoints, with its size and its end. That is a zip's list of checksums.
Checkpoints = dict[str, tuple[int, bytes]]


class Source(Protocol):
    """What a mirror needs of a store that it only reads."""

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes: ...

    def download(self, name: str, destination: Path) -> None: ...


class Copy(NamedTuple):
    """One line of a mirror's list."""

    source: str
    target: str
    stamp: Stamp | None = None  # of a script's file. A folder here that has that version is left
    root: str = ""  # the folder of the target that a link's path starts from
    size: int = 0  # of a checkpoint


def mirror(
    source: Source,
    target: Store,
    copies: Iterable[Copy],
    on_copied: Callable[[Copy], None] = lambda copy: None,
    checkpoints: Checkpoints | None = None,
) -> None:
    """Copies files. One that has gone is passed over, and one that fails holds up no other.

    With the `checkpoints` that the target has, the files go in order, and a checkpoint that has
    several names is transferred once.
    """
    errors: list[Exception] = []

    def transfer(copy: Copy) -> None:
        try:
            move = _download if isinstance(target, FolderStore) else _upload
            if move(source, target, copy, checkpoints):
                on_copied(copy)
        except UnreachableError:
            raise
        except (Error, OSError) as error:
            errors.append(error)

    in_parallel(transfer, copies, width=4 if checkpoints is None else 1)
    if errors:
        raise Error(f"{plural(len(errors), 'file')} could not be copied: {errors[0]}")


def is_checkpoint(name: str) -> bool:
    return name.endswith(".pt")


def identify(source: Source, name: str, size: int) -> tuple[int, bytes]:
    return size, source.read(name, max(0, size - _ZIP_DIRECTORY_BYTES))


def holds(folder: Path, copy: Copy) -> bool:
    """Whether a folder has this version of a script's file."""
    path = os.path.relpath(copy.target, copy.root)
    found = listing.stamp(str(folder / copy.root), path)
    # Some disks make every file executable.
    return copy.stamp is not None and found in (copy.stamp, copy.stamp._replace(executable=True))


def set_attributes(file: Path, stamp: Stamp) -> None:
    if stamp.executable:
        mode = file.stat().st_mode
        file.chmod(mode | (mode & 0o444) >> 2)  # for whoever may read it
    os.utime(file, ns=(stamp.modified_ns, stamp.modified_ns))


def _download(source: Source, target: Store, copy: Copy, held: Checkpoints | None) -> bool:
    assert isinstance(target, FolderStore)
    file = target.path / copy.target
    try:
        if copy.stamp:
            _place(source, target.path, copy, copy.stamp)
        elif held is None or not is_checkpoint(copy.target):
            source.download(copy.source, file)
        else:
            if not _copy_twin(target, copy.target, identify(source, copy.source, copy.size), held):
                source.download(copy.source, file)
            held[copy.target] = identify(target, copy.target, file.stat().st_size)
    except MissingError:
        return False
    return True


def _place(source: Source, folder: Path, copy: Copy, stamp: Stamp) -> None:
    if holds(folder, copy):
        return
    root, file = folder / copy.root, folder / copy.target
    move_obstacle(root, file, folder / REPLACED_FOLDER)
    if stamp.link:
        with replacing(file) as tmp:
            tmp.symlink_to(os.path.relpath(root / stamp.link, file.parent))
    else:
        source.download(copy.source, file)
        set_attributes(file, stamp)


def move_obstacle(root: Path, file: Path, aside: Path) -> None:
    """Moves into `aside` a folder that has the file's name, or a file or link with a parent's."""
    path = file.relative_to(root)
    for part in (*reversed(path.parents[:-1]), path):
        found = root / part
        is_folder = found.is_dir() and not found.is_symlink()
        if os.path.lexists(found) and is_folder == (part == path):
            aside.mkdir(parents=True, exist_ok=True)
            found.rename(Path(tempfile.mkdtemp(prefix="", dir=aside), part.name))


def _upload(source: Source, target: Store, copy: Copy, held: Checkpoints | None) -> bool:
    """Passes over a file that is being written, since half must not replace a whole one."""
    assert isinstance(source, FolderStore)
    if copy.stamp and copy.stamp.link:  # which the list alone describes
        return True
    try:
        file = (source.path / copy.source).open("rb")
    except _GONE:
        return False
    with file:
        if copy.stamp and _is_being_written(file):
            return False
        if held is None or not is_checkpoint(copy.target):
            target.upload(file, copy.target)
            return True
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ZIP_DIRECTORY_BYTES))
        identity = size, file.read()
        file.seek(0)
        if not _copy_twin(target, copy.target, identity, held):
            target.upload(file, copy.target)
        held[copy.target] = identity
    return True


def _is_being_written(file: IO[bytes]) -> bool:
    before = os.fstat(file.fileno())
    if before.st_size <= _SMALL_BYTES or time.time() - before.st_mtime > _SETTLING_SECONDS:
        return False
    time.sleep(_SETTLING_SECONDS)
    return os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns


def _copy_twin(target: Store, name: str, identity: tuple[int, bytes], held: Checkpoints) -> bool:
    """Gives the target a checkpoint that it has already, under any name."""
    twins = [other for other in held if held[other] == identity]
    if twins and name not in twins:
        held.pop(name, None)  # a copy whose answer is lost may have been made
        target.copy(twins[0], name)
    return bool(twins)


class DataFile(NamedTuple):
    name: str
    size: int
    sha256: str | None = None


def pack_files(manifest: pack.Manifest, names: Iterable[str]) -> list[DataFile]:
    return [DataFile(n, manifest.size([n]), manifest.files[n]["sha256"]) for n in names]


def lacking(target: Store, files: list[DataFile]) -> list[DataFile]:
    """Returns the files that a store lacks. Writes are atomic, so the right size proves a file."""
    present = {file.name: file.size for file in target.walk()} if files else {}
    return [file for file in files if present.get(file.name) != file.size]


def copy_pack(
    manifest: pack.Manifest,
    target: Store,
    variants: list[str],
    owner: str,
    copy_files: Callable[[list[DataFile]], None],
) -> Iterator[None]:
    """Copies a pack in the order that it is needed. It yields once training can start.

    `copy_files` transfers those that the target lacks: a launcher pushes them, and a node pulls.
    """
    first, later = manifest.transfer_order(variants)
    marker = f"{pack.ARRIVING}{owner}"
    target.write(marker, b"")
    target.write(pack.FILE, manifest.encode())
    copy_files(pack_files(manifest, first))
    yield
    copy_files(pack_files(manifest, later))
    target.remove([marker])


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
