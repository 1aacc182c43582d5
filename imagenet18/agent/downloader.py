"""Downloads the data from its store to this node's cache, in the order that it is needed.

The copy runs as `python -m imagenet18.agent download`, on several cores, beside the training.
A rented node begins it earlier, as a prefetch during set-up, which that command then waits for.
A cache's folder is named by its content, so no run can change the data under another.
"""

import hashlib
import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from imagenet18.agent.processes import kill_group, kill_holder
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import locks, pack
from imagenet18.formats.files import atomic_write, replacing
from imagenet18.formats.job import DATA_LINK, PREFETCH_LOCK, DataSpec, Job
from imagenet18.signals import die_with_parent
from imagenet18.store import list_data, open_store
from imagenet18.store.folder import FolderStore
from imagenet18.store.mirror import DataFile, copy_pack, pack_files
from imagenet18.text import amount

_HEARTBEAT_FILE = Path("data-moving")
_HUNG_SECONDS = 300  # longer than any one request, with its retries
_TRIES = 8  # over about two minutes
_PROCESSES = 12
_QUIET_SECONDS = 120


class DataDownloader:
    """Starts the download, if the data has a source, and watches the data arrive."""

    def __init__(self, data: DataSpec, first_attempt: int) -> None:
        self._folder = Path(DATA_LINK, data.name)
        self._ready_file = _ready_file(first_attempt)
        self._process = None
        if data.source:
            _heartbeat()
            argv = [sys.executable, "-m", "imagenet18.agent", "download"]
            self._process = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)

    @property
    def ready(self) -> bool:
        return not self._process or self._ready_file.exists()

    @property
    def copy_seconds(self) -> float | None:
        """How long the data that the workers need first took to arrive."""
        return float(self._ready_file.read_text()) if self._process and self.ready else None

    @property
    def busy(self) -> bool:
        """Whether data is still arriving, so that a worker may be waiting for it."""
        if self._process:
            return self._process.poll() is None
        with suppress(OSError):
            if any(self._folder.glob(f"{pack.ARRIVING}*")):
                changed = max(file.stat().st_mtime for file in self._folder.iterdir())
                return time.time() - changed < _QUIET_SECONDS
        return False

    def problem(self) -> str | None:
        if not self._process or not self._process.stdout:
            return None
        if self._process.poll():
            said = self._process.stdout.read()
            return str(Error(**json.loads(said))) if said else "the data could not be copied"
        # The stall timeout is off during a download, so the download needs its own.
        if self.busy and (quiet := time.time() - _HEARTBEAT_FILE.stat().st_mtime) > _HUNG_SECONDS:
            return f"the download of the data has not moved for {quiet:.0f} s"
        return None

    def cancel(self) -> None:
        if self._process and self._process.poll() is None:
            kill_group(self._process.pid)
            self._process.wait()
            cancel_prefetch()


class _File(NamedTuple):
    url: str
    name: str
    target: Path
    size: int
    sha256: str | None = None


def cancel_prefetch() -> None:
    while kill_holder(Path(PREFETCH_LOCK)):
        time.sleep(0.01)


def finish_download(job: Job) -> None:
    """Waits for any prefetch, then downloads what is missing, and raises if that fails."""
    die_with_parent()
    while locks.holder(Path(PREFETCH_LOCK)):
        time.sleep(0.2)
    download(job)


def download(job: Job) -> None:
    ready, done = _ready_file(job.first_attempt), Path(f"data-done-{job.first_attempt}")
    if not (job.data and (source := job.data.source)) or done.exists():
        return
    began = time.monotonic()

    def mark_ready() -> None:
        if not ready.exists():
            atomic_write(ready, b"%.3f" % (time.monotonic() - began))

    _download(job, job.data, source, mark_ready)
    mark_ready()
    done.touch()


def _ready_file(attempt: int) -> Path:
    return Path(f"data-ready-{attempt}")


def _download(job: Job, data: DataSpec, source: str, mark_ready: Callable[[], None]) -> None:
    store = open_store(source, region=job.region)
    raw = store.read(pack.FILE) if data.variants and store.has(pack.FILE) else b""
    manifest = pack.Manifest.decode(raw, source)
    if not manifest:
        _download_files(job, data, source)
        return
    folder = _link_cache(data, manifest.id) / data.name

    def located(files: list[DataFile]) -> list[_File]:
        return [_File(source, name, folder / name, size, sha256) for name, size, sha256 in files]

    first, later = manifest.transfer_order(data.variants or [])
    _check_room(located(pack_files(manifest, first + later)))
    owner, variants = f"{job.run_id}-{job.node}", data.variants or []
    for _ in copy_pack(
        manifest,
        FolderStore(folder),
        variants,
        owner,
        lambda files: _copy_all(located(files), job.region),
    ):
        mark_ready()


def _download_files(job: Job, data: DataSpec, source: str) -> None:
    """Downloads loose files. They have no order of need, so the workers wait for them all."""
    digest, files = hashlib.sha256(), []
    for url, file, suffix in list_data(source, data.variants, region=job.region):
        _heartbeat()
        digest.update(
            ascii((data.name + suffix, file.size, file.version or file.modified)).encode()
        )
        files.append(_File(url, file.name, Path(DATA_LINK, data.name + suffix), file.size))
    if not files:
        raise Error(f"{source} holds no files")
    _link_cache(data, digest.hexdigest()[:16])
    _check_room(files)
    _copy_all(files, job.region)


def _link_cache(data: DataSpec, content_id: str) -> Path:
    Path(data.cache, content_id).mkdir(parents=True, exist_ok=True)
    with replacing(Path(data.link)) as tmp:
        tmp.symlink_to(Path(data.cache, content_id))
    return Path(DATA_LINK)


def _check_room(files: list[_File]) -> None:
    needed = sum(file.size for file in files if not file.target.exists())
    if needed > (free := shutil.disk_usage(DATA_LINK).free):
        raise Error(
            f"the data needs {amount(needed)} in {Path(DATA_LINK).resolve()}, "
            f"which has {amount(free)} free",
            "make room, or shrink the pack with `data prepare --max-side`",
        )


def _copy_all(files: list[_File], region: str | None) -> None:
    if wanted := [file for file in files if not file.target.exists()]:
        print(f"Copying {len(wanted):,} files from {wanted[0].url}", file=sys.stderr, flush=True)
        count = min(_PROCESSES, len(wanted), 2 * multiprocessing.cpu_count())
        # Unlike a multiprocessing pool, this notices a process that was killed.
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), die_with_parent)
        try:
            list(pool.map(partial(_copy, region), wanted, chunksize=1 + len(wanted) // 10_000))
        finally:
            pool.shutdown(cancel_futures=True)


def _copy(region: str | None, file: _File) -> None:
    for attempt in range(1, _TRIES + 1):
        _heartbeat()
        try:
            with replacing(file.target) as tmp, tmp.open("w+b") as copy:
                open_store(file.url, region=region).read_into(file.name, copy, _heartbeat)
                copy.seek(0)
                if file.sha256 and hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
                    raise UnreachableError(f"{file.url}/{file.name} does not match its checksum")
            return
        except UnreachableError as error:
            if attempt == _TRIES:
                raise Error(error.problem, "try `imagenet18 data check` on it") from error
            time.sleep(min(2 ** (attempt - 1), 45))


def _heartbeat(_: int = 0) -> None:
    _HEARTBEAT_FILE.touch()
