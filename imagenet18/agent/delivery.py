"""Brings the data from S3 to this node, in the order that the schedule needs it.

The copying runs as `python -m imagenet18.agent fetch`, on several cores, beside the training.
"""

import hashlib
import multiprocessing
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from imagenet18.agent.workers import kill_group
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import pack
from imagenet18.formats.files import atomic_write, replacing
from imagenet18.formats.job import Delivery, Job
from imagenet18.lifeline import die_with_parent
from imagenet18.store.s3 import S3Store, s3_client

_ENOUGH_TO_START = Path("data-ready")
_SIGN_OF_LIFE = Path("data-moving")
_HUNG_SECONDS = 300  # longer than any one request, with its retries
_TRIES = 8  # over about two minutes
_PROCESSES = 12
_QUIET_SECONDS = 120


class Courier:
    """The agent's view of a delivery."""

    def __init__(self, delivery: Delivery) -> None:
        self._folder = Path(delivery.folder)
        self._process = None
        if delivery.source:
            _ENOUGH_TO_START.unlink(missing_ok=True)
            _show_life()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "imagenet18.agent", "fetch"],
                stdout=subprocess.PIPE,
                start_new_session=True,
            )

    @property
    def ready(self) -> bool:
        return not self._process or _ENOUGH_TO_START.exists()

    @property
    def busy(self) -> bool:
        """Whether a worker that waits for data has reason to."""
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
            return self._process.stdout.read().decode().strip() or "the data could not be copied"
        # A copier at work excuses the workers from the stall watchdog, so it needs its own.
        if self.busy and (quiet := time.time() - _SIGN_OF_LIFE.stat().st_mtime) > _HUNG_SECONDS:
            return f"the copy of the data from S3 has not moved for {quiet:.0f} s"
        return None

    def cancel(self) -> None:
        if self._process and self._process.poll() is None:
            kill_group(self._process.pid)
            self._process.wait()


def fetch(job: Job, delivery: Delivery, source: str) -> None:
    die_with_parent()
    region = job.rental.region if job.rental else None
    folder = Path(delivery.folder)
    store = _store(source, region)
    raw = store.read(pack.FILE) if store.has(pack.FILE) else b""
    if not (manifest := pack.Manifest.decode(raw, source)):
        _fetch_folders(source, region, folder, delivery.variants)
        _ENOUGH_TO_START.touch()
        return

    first, later = manifest.delivery_order(delivery.variants)
    if (folder / pack.FILE).exists() and (folder / pack.FILE).read_bytes() != raw:
        shutil.rmtree(folder)  # a cache of what this address held before
    atomic_write(marker := folder / f"{pack.ARRIVING}{job.run_id}-{job.node}", b"")
    atomic_write(folder / pack.FILE, raw)
    _check_room(folder, manifest.size(n for n in first + later if not (folder / n).exists()))
    for names in (first, later):
        _copy_all(source, region, folder, [(n, manifest.files[n]["sha256"]) for n in names])
        _ENOUGH_TO_START.touch()
    marker.unlink()


def _fetch_folders(source: str, region: str | None, folder: Path, variants: list[str]) -> None:
    """Class folders have no order of need and no checksums, so training waits for all of them."""
    for variant in dict.fromkeys(["", *(v for v in variants if v.startswith(("/", "-sz/")))]):
        url = source.rstrip("/") + variant
        target = Path(f"{folder}{variant}")
        files = {}
        for name, size in _store(url, region).walk():
            _show_life()
            if ".." not in name.split("/"):
                files[name] = size
        if files:
            target.mkdir(parents=True, exist_ok=True)
            _check_room(target, sum(size for n, size in files.items() if not (target / n).exists()))
            _copy_all(url, region, target, [(name.lstrip("/"), None) for name in files])


def _copy_all(
    url: str, region: str | None, folder: Path, files: list[tuple[str, str | None]]
) -> None:
    wanted = [file for file in files if not (folder / file[0]).exists()]
    if wanted:
        print(f"Copying {len(wanted):,} files from {url}", file=sys.stderr, flush=True)
        count = min(_PROCESSES, len(wanted), 2 * multiprocessing.cpu_count())
        # Unlike a multiprocessing pool, this notices a copier that was killed.
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_copier)
        try:
            batch = 1 + len(wanted) // 10_000
            list(pool.map(partial(_copy, url, region, folder), wanted, chunksize=batch))
        finally:
            pool.shutdown(cancel_futures=True)


def _start_copier() -> None:
    die_with_parent()
    _store.cache_clear()  # a forked process must not share its parent's connections


def _copy(url: str, region: str | None, folder: Path, file: tuple[str, str | None]) -> None:
    name, checksum = file
    for attempt in range(1, _TRIES + 1):
        _show_life()
        try:
            with replacing(folder / name) as draft:
                _store(url, region).download(name, draft, on_bytes=_show_life)
                with draft.open("rb") as copy:
                    if checksum and hashlib.file_digest(copy, "sha256").hexdigest() != checksum:
                        raise UnreachableError(f"{url}/{name} does not match its checksum")
            return
        except UnreachableError as error:
            if attempt == _TRIES:
                raise Error(error.problem, "try `imagenet18 data check` on it") from error
            time.sleep(min(2 ** (attempt - 1), 45))


def _show_life(_: int = 0) -> None:
    _SIGN_OF_LIFE.touch()


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"the data needs {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB are free",
            "make room, or shrink the pack with `data prepare --max-side`",
        )


@cache
def _store(url: str, region: str | None) -> S3Store:
    return S3Store(s3_client(region=region), url)
