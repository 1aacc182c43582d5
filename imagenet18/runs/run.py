"""One run: its record on this computer, and the way to its nodes and its results."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats import record as record_format
from imagenet18.formats.files import NewerFormatError, atomic_write
from imagenet18.formats.record import Machine, Record
from imagenet18.plan.options import Options
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider
from imagenet18.remote.node import Node, Result
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

if TYPE_CHECKING:
    from imagenet18.store.s3 import S3Store


class Run:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder = folder
        self.record = record
        self.read_directly: set[int] = set()  # ranks whose copy in the vault has fallen behind
        self._saving = threading.RLock()

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, _read(folder))

    @property
    def name(self) -> str:
        return self.record.run

    @property
    def options(self) -> Options:
        return Options.of(self.record.options)

    @property
    def launch_lock(self) -> Path:
        """Held by the command that is starting the run, until the agents can do without it."""
        return self.folder / ".launch.lock"

    @property
    def follow_lock(self) -> Path:
        """Held by the command that would restart the run."""
        return self.folder / ".follow.lock"

    @property
    def ahead_mark(self) -> Path:
        """Exists while this computer has node 0's results, and S3 has only older ones."""
        return self.folder / f".ahead-of-s3-{self.record.attempt}"

    @cached_property
    def provider(self) -> Provider:
        return get_provider(self.options)

    @property
    def vault(self) -> "S3Store | None":
        return self.provider.vault(self.record)

    def reload(self) -> None:
        with self._saving:
            self.record = _read(self.folder)

    def sync(self) -> None:
        """Takes the vault's record if another computer has moved the run on."""
        ours = self.record
        theirs = self._published()
        if (theirs.attempt, theirs.updated) > (ours.attempt, ours.updated):
            fetched = ours.fetched and theirs.attempt == ours.attempt
            options = theirs.options | {"profile": ours.options.get("profile")}
            self.record = theirs
            self.note(fetched=fetched, options=options)

    def is_being_restarted(self) -> bool:
        return (
            self.record.state in ("failed", "lost") and locks.holder(self.follow_lock) is not None
        )

    def is_superseded(self) -> bool:
        """Whether another computer has begun a later attempt, which is not ours to touch."""
        return self._published().attempt > self.record.attempt

    def note(self, **changes: Any) -> None:
        """Changes the record on this computer only."""
        with self._saving:
            self.record = replace(self.record, **changes)
            atomic_write(self.folder / record_format.FILE, self.record.encode())

    def save(self, **changes: Any) -> None:
        self.note(updated=time.time(), **changes)
        with suppress(Error):  # the next save sends it all again
            if not (self.record.final and self.is_superseded()):
                self.publish()

    def publish(self) -> None:
        if self.vault:
            self.vault.write(record_format.FILE, self.record.encode())

    def amend_attempt(self, **changes: Any) -> list[record_format.Attempt]:
        """The record's attempts with the last one changed, ready for `save`."""
        *earlier, latest = self.record.attempts
        return [*earlier, replace(latest, **changes)]

    def stage(self, stage: str, rank: int | None = None) -> None:
        with self._saving:
            if not self.record.final:  # a straggler's word must not undo a rollback
                states = self.record.node_states or [stage] * self.record.machines
                states = [stage if rank in (None, n) else s for n, s in enumerate(states)]
                self.note(node_states=states)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Any command may be the one to see a run end, and several may see it at once."""
        with locks.exclusive(self.folder / ".record.lock"):
            self.reload()
            yield

    def node(self, machine: Machine) -> Node:
        return self.provider.connect(self, machine)

    def node_results(self, machine: Machine) -> Store:
        return self.node(machine).files(machine.results)

    def results(self, rank: int) -> Store:
        """Where a node's log and results are best read now."""
        if self.record.fetched:
            return FolderStore(self.folder)
        if self.vault and (rank not in self.read_directly or self.record.released):
            return self.vault
        if rank >= len(self.record.nodes):
            return FolderStore(self.folder)
        return self.node_results(self.record.nodes[rank])

    def python(self, machine: Machine) -> list[str]:
        """A node's Python, as run in its folder, with the packages that were installed for it."""
        local = self.record.provider == "local"
        return [machine.python] if local else ["env", "PYTHONPATH=packages", machine.python]

    def call_agent(
        self, machine: Machine, command: str, stdin: bytes = b"", timeout: float = 60
    ) -> Result:
        argv = [*self.python(machine), "-m", "imagenet18.agent", command]
        return self.node(machine).run(argv, cwd=machine.folder, stdin=stdin, timeout=timeout)

    def _published(self) -> Record:
        try:
            raw = self.vault.read(record_format.FILE) if self.vault else b""
            return Record.decode(raw, "its record in S3") if raw else self.record
        except NewerFormatError:
            raise
        except Error:
            return self.record  # what is known here will have to do


def _read(folder: Path) -> Record:
    path = folder / record_format.FILE
    return Record.decode(path.read_bytes(), path)
