"""The interface of a connection to a node, and the connection to this computer."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from imagenet18.debug import log
from imagenet18.errors import Error, UnreachableError
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore


class RefusedError(UnreachableError):
    """A host answered, but its key, our key or its Python was wrong. Waiting will not help."""

    exit_status = 2


class Result(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def message(self) -> str:
        lines = (self.stderr or self.stdout).decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-10:]) or f"exit status {self.status}"


class Connection(ABC):
    def run(
        self, argv: Sequence[str], cwd: str | None = None, stdin: bytes = b"", timeout: float = 60
    ) -> Result:
        """Runs a command, and raises once `timeout` seconds have passed."""
        result = self._run(list(argv), cwd, stdin, timeout)
        if result.status:  # `stdin` may hold secrets, so it is never logged
            log.debug("%.200r in %s: %s", argv, cwd, result.message)
        return result

    @abstractmethod
    def _run(self, argv: list[str], cwd: str | None, stdin: bytes, timeout: float) -> Result: ...

    @abstractmethod
    def files(self, folder: str) -> Store: ...


class LocalConnection(Connection):
    def _run(self, argv: list[str], cwd: str | None, stdin: bytes, timeout: float) -> Result:
        try:
            done = subprocess.run(argv, cwd=cwd, input=stdin, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired as error:
            raise Error(f"{argv[0]} did not finish within {timeout:g} s") from error
        except OSError as error:
            return Result(127, b"", str(error).encode())  # as a remote shell would answer
        return Result(done.returncode, done.stdout, done.stderr)

    def files(self, folder: str) -> FolderStore:
        return FolderStore(Path(folder))
