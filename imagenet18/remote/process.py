"""A connection through a local program that runs a command on a node, such as ssh or kubectl."""

import os
import selectors
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from imagenet18.errors import UnreachableError
from imagenet18.remote.rpc_client import BrokenError, RpcConnection, Stream

_CANNOT_RUN = (126, 127)  # a shell's statuses; any other may be the local program's own


class ProcessConnection(RpcConnection):
    """`command(shell_line)` returns the argv that runs that line on the node."""

    def __init__(self, name: str, python: str, command: Callable[[str], list[str]]) -> None:
        super().__init__(name, python)
        self._command = command

    def _open(self, shell_line: str) -> Stream:
        return ProcessStream(self.name, self._command(shell_line))


class ProcessStream(Stream):
    def __init__(self, name: str, argv: list[str]) -> None:
        # A file, since a pipe that nobody reads would fill up and stall the program.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the stream)
        try:
            # In a session of its own it cannot prompt, and outlives a Ctrl-C that we handle.
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise UnreachableError(f"cannot reach {name}: {argv[0]}: {error.strerror}") from error
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        self._end = weakref.finalize(self, _end, self._process, self._errors)  # also at exit

    def send(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            self._wait(self._input, selectors.EVENT_WRITE)
            try:
                left = left[self._input.write(left) or 0 :]
            except OSError as error:
                raise BrokenError from error

    def recv(self, size: int) -> bytes:
        self._wait(self._output, selectors.EVENT_READ)
        return self._output.read(size)

    def close(self) -> None:
        self._end()

    def post_mortem(self) -> tuple[int | None, str]:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status, said = self._process.returncode, last_lines(self._errors)
        self.close()
        if status in _CANNOT_RUN:
            return status, said
        return None, said or (f"exit status {status}" if status else "")

    def _wait(self, pipe: IO[bytes], event: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, event)
            if not selector.select(self.timeout):
                raise BrokenError


def last_lines(errors: IO[bytes], count: int = 10) -> str:
    """Returns the end of what a program wrote to a file."""
    size = os.fstat(errors.fileno()).st_size
    text = os.pread(errors.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")
    return "\n".join(text.strip().splitlines()[-count:])


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    for file in (process.stdin, process.stdout, errors):
        if file:
            file.close()
    if process.poll() is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with any proxy that it started
        process.wait()
