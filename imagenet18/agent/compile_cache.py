"""Carries what the workers compile to the next run on this kind of machine, through a store.

The cache is code that will be run, so only its owner's is used: in a bucket that is told by a
signature, and on a shared disk by who owns the folder. Whatever goes wrong, the run compiles cold.
"""

import hashlib
import hmac
import io
import json
import os
import platform
import re
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.job import CompileCacheSpec
from imagenet18.store import is_url, open_store
from imagenet18.store.base import Store

_VERSION = 1
_MAX_BYTES = 1 << 30  # unpacked
_SIGNATURE_BYTES = hashlib.sha256().digest_size
_RESTORE_SECONDS = 15  # well under what compiling takes
_QUIET_SECONDS = 5
_LAST_SAVE_SECONDS = 2  # the machines are billed meanwhile, and the heartbeat has paused
_LINKING_SECONDS = 2
_TRANSIENT = re.compile(r"locks|tmp.*|.*\.(lock|tmp)")
_HARDWARE = re.compile(r"^(?:model name|flags|CPU part|Features|Model)\s*:.*", re.MULTILINE)


class CompileCache:
    """Restores the cache in a thread, which then, if `saves`, stores what the cache gains."""

    def __init__(self, spec: CompileCacheSpec, region: str | None, saves: bool) -> None:
        self._spec, self._region, self._saves = spec, region, saves
        self._restored, self._closed = threading.Event(), threading.Event()
        self._give_up = time.monotonic() + _RESTORE_SECONDS
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        """Whether the workers may start."""
        return self._restored.is_set() or time.monotonic() > self._give_up

    def finish(self) -> None:
        """Allows a moment to save what is still unsaved, once the workers have ended."""
        self._closed.set()
        self._thread.join(_LAST_SAVE_SECONDS)

    def _run(self) -> None:
        restore(self._spec, self._region)
        folder = Path(self._spec.folder)
        inherited = _list_files(folder) if self._saves else {}
        self._restored.set()
        stored = tried = earlier = inherited
        closed = False
        while self._saves and not closed:
            closed = self._closed.wait(_QUIET_SECONDS)
            files = _list_files(folder)
            files = {path: size for path, size in files.items() if not _may_be_unfinished(path)}
            # Names come from the content, so a file that was only written again is no gain.
            is_due = closed or (files == earlier and files.keys() != tried.keys())
            if is_due and files.keys() - stored.keys():
                tried = files
                with _warning_on_error("saved"):
                    _save(self._spec, self._region, _within_limit(files, inherited))
                    stored = files
            earlier = files


def restore(spec: CompileCacheSpec, region: str | None) -> None:
    """Fills the folder from the store, all at once or not at all, unless it has files already."""
    folder = Path(spec.folder).absolute()
    with _warning_on_error("restored"):
        if any(folder.glob("*")):
            return
        archive = _download(spec, region)
        if not archive:
            return
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unpacked = Path(scratch, "cache")
            unpacked.mkdir(0o700)
            _unpack(archive, unpacked)
            _relocate_triton_groups(unpacked, folder)
            with suppress(OSError):  # the prefetch, or the workers, have filled it meanwhile
                unpacked.rename(folder)


def _download(spec: CompileCacheSpec, region: str | None) -> bytes:
    """Returns the stored archive, or nothing if there is none."""
    try:
        content = _open_store(spec, region).read(_archive_name(), limit=_MAX_BYTES)
    except UnreachableError:  # S3 also refuses a missing key to a role that may not list it
        return b""
    archive, signature = content[:-_SIGNATURE_BYTES], content[-_SIGNATURE_BYTES:]
    if content and not hmac.compare_digest(signature, _sign(spec, archive)):
        raise Error("it is damaged, or was made for a launch from another computer")
    return archive


def _unpack(archive: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r|gz") as tar:
        # Python has the filter from 3.11.4 on, so the members are checked here as well.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        size = 0
        for member in tar:
            size += member.size
            if not member.isfile() or {"", ".."} & set(member.name.split("/")):
                raise Error(f"{member.name!r} is not a plain file within it")
            if size > _MAX_BYTES:
                raise Error("it is too large")
            tar.extract(member, folder, set_attrs=False)


def _relocate_triton_groups(unpacked: Path, folder: Path) -> None:
    """Triton lists a kernel's files by full path, and a scheduled job's folder is new each time."""
    for group in unpacked.rglob("__grp__*"):
        content = json.loads(group.read_bytes())
        place = folder / group.parent.relative_to(unpacked)
        content["child_paths"] = {name: str(place / name) for name in content["child_paths"]}
        group.write_text(json.dumps(content))


def _save(spec: CompileCacheSpec, region: str | None, paths: Iterable[Path]) -> None:
    store = _open_store(spec, region)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as tar:
        for path in sorted(paths):
            tar.add(path, path.relative_to(spec.folder))
    archive = buffer.getvalue()
    # In one request, since the parts of an upload that was cut short would be billed.
    store.write(_archive_name(), archive + _sign(spec, archive))


def _list_files(folder: Path) -> dict[Path, int]:
    """Returns the size of each file that is worth keeping."""
    files: dict[Path, int] = {}
    with suppress(OSError):  # it is not made yet, or is just being renamed
        for entry in list(os.scandir(folder)):
            if _TRANSIENT.fullmatch(entry.name) or entry.is_symlink():
                continue
            if entry.is_dir():
                files |= _list_files(Path(entry))
            elif entry.is_file():
                files[Path(entry)] = entry.stat().st_size
    return files


def _may_be_unfinished(path: Path) -> bool:
    """The linker writes in place, and half a library would break every later run."""
    try:
        return path.suffix == ".so" and time.time() - path.stat().st_mtime < _LINKING_SECONDS
    except OSError:
        return True


def _within_limit(files: dict[Path, int], inherited: dict[Path, int]) -> Iterable[Path]:
    """Chooses the files to store. A full cache starts afresh, so that no entry is kept in part."""
    gained = {path: size for path, size in files.items() if path not in inherited}
    for choice in (files, gained):
        if sum(choice.values()) <= _MAX_BYTES:
            return choice
    raise Error(f"it is over {_MAX_BYTES >> 30} GiB")


def _open_store(spec: CompileCacheSpec, region: str | None) -> Store:
    if is_url(spec.store):
        if not spec.secret:
            raise Error("the job has no key to sign it with")
        return open_store(spec.store, region=region)
    private = Path(f"{spec.store}-{os.getuid()}")
    private.mkdir(0o700, exist_ok=True)
    if private.is_symlink() or private.stat().st_uid != os.getuid():
        raise Error(f"{private} is not a folder of this user's")
    private.chmod(0o700)  # Kubernetes opens a volume's folders to its fsGroup
    return open_store(str(private))


def _archive_name() -> str:
    """Names this kind of machine. torch's keys leave out the CPU and the C library."""
    sources = [Path("/proc/cpuinfo"), *Path("/proc/driver/nvidia/gpus").glob("*/information")]
    text = "\n".join(source.read_text() for source in sources if source.exists())
    hardware = sorted(set(_HARDWARE.findall(text)))
    kind = [platform.machine(), *platform.libc_ver(), platform.python_version(), *hardware]
    return f"v{_VERSION}-{hashlib.sha256(repr(kind).encode()).hexdigest()[:12]}.tar.gz"


def _sign(spec: CompileCacheSpec, archive: bytes) -> bytes:
    return hmac.digest(f"{spec.secret} {_archive_name()}".encode(), archive, "sha256")


@contextmanager
def _warning_on_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            print(f"Warning: the compile cache was not {action}: {error}", flush=True)
