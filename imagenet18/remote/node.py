"""The interface to a node. Everything that a run does to a machine goes through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from imagenet18.errors import UnreachableError
from imagenet18.store.base import Store


class RefusedError(UnreachableError):
    """A host answered, but its key, our key or its Python was wrong. Waiting will not help."""

    exit_status = 2


@dataclass(frozen=True)
class Result:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def complaint(self) -> str:
        lines = (self.stderr or self.stdout).decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-10:]) or f"exit status {self.status}"


class Node(Protocol):
    def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout: float = 60,
    ) -> Result:
        """Raises once `timeout` seconds have passed."""

    def files(self, folder: str) -> Store: ...

    def close(self) -> None:
        """The next call logs in afresh."""
