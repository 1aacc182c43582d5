"""Reads zip and tar files in place, as folders."""

import errno
import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from lzma import LZMAError
from typing import IO, NamedTuple

from imagenet18.errors import UsageError
from training.data.trees import Listed, Tree, join

TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, LZMAError)
READ_ERRORS = (OSError, zipfile.BadZipFile, zlib.error)  # of one file, on a disk or in a zip
_ZIP_ENCRYPTED_FLAG, _ZIP_UTF8_FLAG = 0x1, 0x800


class _Entry(NamedTuple):
    stamp: tuple[int, int]
    open: Callable[[], IO[bytes]] | None  # None for a link to nowhere
    offset: int | None = None  # in a tar, which is fast to read only from front to back


class Archives(Listed):
    """A tree of one archive, or of several, each as a folder."""

    def __init__(self, outer: Tree, top: str, mounts: dict[str, str]) -> None:
        """`mounts` gives each archive's path in `outer`, by its folder here."""
        self._entries = {
            join(folder, name): entry
            for folder, path in mounts.items()
            for name, entry in (_zipped if path.lower().endswith(".zip") else _tarred)(outer, path)
        }
        stamps = {path: entry.stamp for path, entry in self._entries.items()}
        dangling = {path for path, entry in self._entries.items() if not entry.open}
        super().__init__(outer.where(top), stamps, dangling)

    def open(self, path: str) -> IO[bytes]:
        if not (opener := self._entries[path].open):
            raise OSError(errno.ENOENT, "a link to nowhere")
        return opener()

    def offset(self, path: str) -> int | None:
        return self._entries[path].offset


@contextmanager
def naming_damage(origin: str) -> Iterator[None]:
    try:
        yield
    except TAR_ERRORS as error:
        problem = f"{origin} is cut short or damaged: {str(error).splitlines()[0]}"
        raise UsageError(problem, "download it again") from error


def tar_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
        yield member
    # tarfile takes a download that stopped between two files for a whole one.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")


def open_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return archive.extractfile(member) or io.BytesIO()


def _tarred(outer: Tree, path: str) -> Iterator[tuple[str, _Entry]]:
    with naming_damage(outer.where(path)):
        archive = tarfile.open(fileobj=outer.open(path))  # noqa: SIM115 (it lives with the tree)
        members = {_relative(m.name): m for m in tar_members(archive) if not m.isdir()}
    version = zlib.crc32(ascii(outer.stamp(path)).encode())
    for name, member in members.items():
        target: tarfile.TarInfo | None = member
        if member.issym() or member.islnk():
            start = posixpath.dirname(name) if member.issym() else ""
            target = members.get(_relative(posixpath.join(start, member.linkname)))
        if target and target.isfile():
            opener = partial(open_member, archive, target)
            yield name, _Entry((target.size, version), opener, target.offset)
        else:
            yield name, _Entry((0, version), None)


def _zipped(outer: Tree, path: str) -> Iterator[tuple[str, _Entry]]:
    try:
        archive = zipfile.ZipFile(outer.open(path))
    except zipfile.BadZipFile as error:
        raise UsageError(f"{outer.where(path)} is not a whole zip", "download it again") from error
    for member in archive.infolist():
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise UsageError(f"{outer.where(path)} is encrypted", "unpack it, and give the folder")
        if not (name := _zipped_name(member)).endswith("/"):
            yield (
                _relative(name),
                _Entry((member.file_size, member.CRC), partial(archive.open, member)),
            )


def _zipped_name(member: zipfile.ZipInfo) -> str:
    """Decodes a name. Info-ZIP and macOS write unflagged UTF-8, which zipfile reads as cp437."""
    name = member.filename.replace("\\", "/")
    try:
        return name if member.flag_bits & _ZIP_UTF8_FLAG else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _relative(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")
