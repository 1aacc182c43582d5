"""One run: its record on this computer, and the way to its nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from imagenet18.formats import locks
from imagenet18.formats import record as record_format
from imagenet18.formats.files import write_whole
from imagenet18.formats.record import Machine, Record
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider
from imagenet18.remote.node import Node, Result
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore


class Run:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder = folder
        self.record = record
        self._nodes: dict[int, Node] = {}

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, _read(folder))

    @property
    def name(self) -> str:
        return self.record.run

    @property
    def launch_lock(self) -> Path:
        """Held by the command that is starting the run, until the agents can do without it."""
        return self.folder / ".launch.lock"

    @cached_property
    def provider(self) -> Provider:
        return get_provider(self.record.provider)

    def reload(self) -> None:
        self.record = _read(self.folder)

    def save(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        write_whole(self.folder / record_format.FILE, self.record.encode())

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Any command may be the one to see a run end, and several may see it at once."""
        with locks.exclusive(self.folder / ".record.lock"):
            self.reload()
            yield

    def node(self, machine: Machine) -> Node:
        if machine.rank not in self._nodes:
            self._nodes[machine.rank] = self.provider.connect(self.record, machine)
        return self._nodes[machine.rank]

    def results(self, rank: int) -> Store:
        """Where a node's log and results can be read now."""
        if self.record.fetched or not self.record.nodes:
            return FolderStore(self.folder)
        machine = self.record.nodes[rank]
        return self.node(machine).files(machine.results)

    def call_agent(self, machine: Machine, command: str, stdin: bytes = b"") -> Result:
        argv = [machine.python, "-m", "imagenet18.agent", command]
        return self.node(machine).run(argv, cwd=machine.folder, stdin=stdin)


def _read(folder: Path) -> Record:
    path = folder / record_format.FILE
    return Record.decode(path.read_bytes(), path)
