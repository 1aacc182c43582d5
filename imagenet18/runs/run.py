"""One run: its folder, and the only code that writes its record."""

import threading
import time
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Self

from imagenet18.debug import ignoring, log
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.files import NewerFormatError, atomic_write, known_fields
from imagenet18.formats.record import FILE, Handle, RunRecord
from imagenet18.formats.states import CRASHED
from imagenet18.formats.transitions import (
    Cancelled,
    Fetched,
    Granted,
    NodeProgressed,
    Refused,
    Removed,
    Replaced,
    Requested,
    RunEvent,
    Timed,
    is_stale,
    transition,
)
from imagenet18.plan.options import Options
from imagenet18.providers import get_provider, load_options, provider_class
from imagenet18.providers.base import Provider
from imagenet18.store import open_store
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

# These are of no use to another computer, or the event that always follows publishes them.
_UNPUBLISHED = (
    NodeProgressed,
    Fetched,
    Replaced,
    Cancelled,
    Requested,
    Refused,
    Granted,
    Timed,
    Removed,
)


class Run:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.folder = folder
        self.record = record
        self.launch_lock = folder / ".launch.lock"  # held by the command that is starting the run
        self.follow_lock = folder / ".follow.lock"  # held by the command that would restart it
        self.down_lock = folder / ".down.lock"  # held by the command that is removing it
        self.write_error: Exception | None = None  # why the record on disk is behind this one
        self._unwritten: list[tuple[RunEvent, int]] = []
        self._mutex = threading.RLock()

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, read_record(folder))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def options(self) -> Options:
        return load_options(self.record.options | {"provider": self.record.provider})

    @property
    def handle(self) -> Handle:
        return Handle(**known_fields(Handle, self.record.handle))

    @cached_property
    def provider(self) -> Provider:
        return get_provider(self.options)

    @property
    def artifact_store(self) -> Store | None:
        """Where the record and the results outlive the nodes, if anywhere."""
        url, profile = self.handle.output, self.record.options.get("profile")
        return open_store(url, profile, self.handle.region) if url else None

    def results(self, rank: int) -> Store:
        return (
            FolderStore(self.folder) if self.record.fetched else self.provider.results(self, rank)
        )

    def apply(self, event: RunEvent, required: bool = False, job: int | None = None) -> None:
        """Applies an event of a job, by default the current, and saves and publishes the record.

        If the record cannot be written, the event is kept in memory and tried again with the
        next, so that no full disk or damaged file stops a teardown.
        """
        with self._mutex:
            before = self.record
            self._unwritten.append((event, before.job if job is None else job))
            self.record = _apply(before, self._unwritten[-1])
            try:
                self._write()
                self._unwritten, self.write_error = [], None
            except (Error, OSError) as error:
                log.debug("the record is not saved: %s", error)
                self.write_error = error
                if required:
                    self.record = before
                    self._unwritten.pop()
                    raise
            if changed := self.record != before:
                log.debug(
                    "attempt %d is %s after %.200r", self.record.attempt, self.record.state, event
                )
        if changed and not isinstance(event, _UNPUBLISHED):
            with ignoring(Error):  # the next event publishes it all again
                self.publish()

    def reload(self) -> None:
        with self._mutex, ignoring(Error):
            self.record = reduce(_apply, self._unwritten, read_record(self.folder))

    def sync(self) -> None:
        """Takes the published record, if another computer has moved the run on."""
        ours, theirs = self.record, self._published()
        if is_stale(ours.job, theirs) or (theirs.job == ours.job and theirs.updated > ours.updated):
            fetched = ours.fetched and theirs.attempt == ours.attempt
            options = theirs.options | {"profile": ours.options.get("profile")}
            theirs = replace(theirs, run=self.name, options=options, fetched=fetched)
            self.apply(
                Replaced(replace(theirs, unsaved=[], speeds=ours.speeds) if fetched else theirs)
            )

    def publish(self) -> None:
        store = self.artifact_store
        if store and self.record.has_workload and not (self.record.final and self.is_superseded()):
            store.write(FILE, self.record.encode())

    def is_superseded(self) -> bool:
        """Whether another command, on any computer, has begun a later job."""
        if not self.record.has_workload:
            return False
        with ignoring(Error):
            if is_stale(self.record.job, read_record(self.folder)):
                return True
        return is_stale(self.record.job, self._published())

    def is_being_restarted(self) -> bool:
        return self.record.state in CRASHED and locks.holder(self.follow_lock) is not None

    def _write(self) -> None:
        with locks.exclusive(self.folder / ".record.lock"):
            stored = read_record(self.folder) if (self.folder / FILE).exists() else None
            if stored and is_stale(self.record.job, stored):
                return  # so that this command can still tell how its own job ended
            if stored:
                self.record = reduce(_apply, self._unwritten, stored)
            if self.record != stored:
                atomic_write(self.folder / FILE, self.record.encode())

    def _published(self) -> RunRecord:
        try:
            store = self.artifact_store
            raw = store.read(FILE) if store else b""
            return RunRecord.decode(raw, "its published record") if raw else self.record
        except NewerFormatError:
            raise
        except Error as error:
            log.debug("the published record is not read: %s", error)
            return self.record


def read_record(folder: Path, fallback: RunRecord | None = None) -> RunRecord:
    path = folder / FILE
    try:
        record = RunRecord.decode(path.read_bytes(), path, fallback)
        return provider_class(record.provider).load(replace(record, run=folder.name), folder)
    except NewerFormatError:
        raise
    except (Error, OSError, ValueError, TypeError) as error:
        why = error.problem if isinstance(error, Error) else str(error).partition("\n")[0]
        fix = f"`imagenet18 down --purge` on {folder.name} ends that run and removes it"
        raise Error(why if str(path) in why else f"{path} cannot be used: {why}", fix) from error


def _apply(record: RunRecord, event_and_job: tuple[RunEvent, int]) -> RunRecord:
    """Stamps the changes that other computers must take for newer."""
    (event, job), now = event_and_job, time.time()
    new = transition(record, event, job, now)
    is_local = isinstance(event, NodeProgressed | Fetched | Removed | Replaced)
    return new if is_local or new == record else replace(new, updated=now)
