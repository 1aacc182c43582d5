"""This computer as a node."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from imagenet18.errors import Error
from imagenet18.remote.node import Result
from imagenet18.store.folder import FolderStore


class LocalNode:
    def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout: float = 60,
    ) -> Result:
        try:
            done = subprocess.run(argv, cwd=cwd, input=stdin, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired as error:
            raise Error(f"{argv[0]} did not finish within {timeout:g} s") from error
        except OSError as error:
            return Result(127, b"", str(error).encode())  # as a remote shell would answer
        return Result(done.returncode, done.stdout, done.stderr)

    def files(self, folder: str) -> FolderStore:
        return FolderStore(Path(folder))

    def close(self) -> None:
        pass
