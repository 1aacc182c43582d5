"""Sends requests to `rpc_server` on a node, over any stream that can run a shell line there."""

import errno
import io
import json
import os
import selectors
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from imagenet18.errors import Error, UnreachableError
from imagenet18.remote import rpc_server
from imagenet18.remote.connection import Connection, RefusedError, Result
from imagenet18.store import listing
from imagenet18.store.base import FileInfo, MissingError, Store

_START_SECONDS = 45
_SILENCE_SECONDS = 20
_RECONNECT_SECONDS = 3  # sshd penalises an address that connects too often
_MAX_SESSIONS = 6  # sshd allows ten on a connection, which the user's own shells may share
_CANNOT_RUN = (126, 127)  # a shell's statuses; any other may be the local program's own


class BrokenError(Exception):
    """The stream failed or timed out, as opposed to a file on this computer."""


class Stream(ABC):
    """The input and output of a shell line that runs on a node."""

    timeout: float = _START_SECONDS  # of silence, after which `send` and `recv` raise BrokenError

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def recv(self, size: int) -> bytes:
        """Returns nothing once the output has ended."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def post_mortem(self) -> tuple[int | None, str]:
        """Closes a failed stream. Returns the line's exit status if known, and any error output."""


class ProcessStream(Stream):
    """The pipes of a local program that runs the line, such as ssh or kubectl."""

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


class RpcConnection(Connection):
    """A connection that is opened when needed, and again when it breaks."""

    def __init__(self, name: str, python: str) -> None:
        self.name = name
        self._python = python
        self.program = "~/" + shlex.quote(python[2:]) if python[:2] == "~/" else shlex.quote(python)
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_MAX_SESSIONS)
        self._idle: list[_Session] = []
        self._failure: tuple[float, UnreachableError] | None = None

    @abstractmethod
    def _open(self, shell_line: str) -> Stream:
        """Starts the line on the node, or raises UnreachableError."""

    def _run(self, argv: list[str], cwd: str | None, stdin: bytes, timeout: float) -> Result:
        request = {"do": "run", "argv": argv, "cwd": cwd, "timeout": timeout}
        output = io.BytesIO()
        head = self.ask(request, io.BytesIO(stdin), output, timeout=timeout)
        both = output.getvalue()
        return Result(head["status"], both[: head["split"]], both[head["split"] :])

    def files(self, folder: str) -> "RemoteStore":
        return RemoteStore(self, folder)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stream.close()

    def ask(
        self, request: dict[str, Any], body: IO[bytes], answer: IO[bytes], timeout: float = 0
    ) -> dict[str, Any]:
        """Sends a request. Each is safe to repeat, so a stale connection gets a second try."""
        with self._slots:
            while True:
                session, fresh = self._session()
                try:
                    head = session.ask(request, body, answer, timeout + _SILENCE_SECONDS)
                    break
                except BrokenError as error:
                    said = session.stream.post_mortem()[1]
                    self.close()
                    if fresh:
                        problem = f"{self.name} stopped answering"
                        raise UnreachableError(f"{problem}: {said}" if said else problem) from error
                except BaseException:
                    session.stream.close()  # it is in the middle of a message
                    raise
            self._idle.append(session)
        if head.get("errno") == errno.ESTALE:  # another NFS client has just replaced the file
            raise UnreachableError(f"on {self.name}: {head['error']}")
        if "error" in head:
            raise Error(f"on {self.name}: {head['error']}")
        return head

    def _session(self) -> tuple["_Session", bool]:
        with self._lock:
            if self._idle:
                return self._idle.pop(), False
            if self._failure and time.monotonic() - self._failure[0] < _RECONNECT_SECONDS:
                raise self._failure[1]
            try:
                return self._start_server(), True
            except UnreachableError as error:
                self._failure = time.monotonic(), error
                raise

    def _start_server(self) -> "_Session":
        python, source = self._python, Path(rpc_server.__file__).read_bytes()
        loader = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        session = _Session(self._open(f"{self.program} -ISc '{loader}'"))
        last_line = session.start(source)
        if last_line is None:
            return session
        status, said = session.stream.post_mortem()
        if status is None:
            raise UnreachableError(f"cannot reach {self.name}: {said or 'it did not answer'}")
        raise RefusedError(
            f"{python} does not run on {self.name}: {said or last_line or f'exit status {status}'}",
            "give --python, with the full path of a Python that has torch",
        )


class _Session:
    """One server process, which takes one request at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._incoming = io.BufferedReader(_Incoming(stream), 1 << 16)

    def start(self, source: bytes) -> str | None:
        """Sends the server's source. Returns None once it is ready, or else its last output."""
        last, deadline = b"", time.monotonic() + _START_SECONDS
        try:
            self.stream.send(source)
        except BrokenError:
            self.stream.timeout = 1  # it has ended, and its output may say why
        try:
            while time.monotonic() < deadline and (line := self._incoming.readline(1 << 16)):
                if line.strip() == rpc_server.READY:
                    return None
                last = line.strip() or last
        except BrokenError:
            pass
        return last.decode(errors="replace")

    def ask(
        self, request: dict[str, Any], body: IO[bytes], answer: IO[bytes], timeout: float
    ) -> dict[str, Any]:
        size = body.seek(0, io.SEEK_END)
        body.seek(0)
        answer.seek(0)
        answer.truncate()
        self.stream.timeout = timeout
        self.stream.send(json.dumps(request | {"size": size}).encode() + b"\n")
        for block in rpc_server.blocks(body, size):
            self.stream.send(block)
        try:
            head: dict[str, Any] = json.loads(self._incoming.readline())
            answer.writelines(rpc_server.blocks(self._incoming, head["size"]))
        except (EOFError, ValueError) as error:
            raise BrokenError from error
        return head


class _Incoming(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class RemoteStore(Store):
    connection: RpcConnection
    folder: str
    is_disk = True

    def walk(self, deep: bool = True) -> Iterator[FileInfo]:
        request = {"do": "walk", "path": self.folder, "deep": deep}
        for file in self.connection.ask(request, io.BytesIO(), io.BytesIO())["files"]:
            yield FileInfo(*file)

    def stamps(self, folder: str, skipped: Sequence[str] = ()) -> dict[str, listing.Stamp]:
        line, path = f'exec {self.connection.program} -IS - "$@"', f"{self.folder}/{folder}"
        source = Path(listing.__file__).read_bytes()
        result = self.connection.run(["sh", "-c", line, "sh", path, *skipped], None, source, 1800)
        if result.status:
            raise Error(f"cannot list {path} on {self.connection.name}: {result.message}")
        return {name: tuple(stamp) for name, stamp in json.loads(result.stdout).items()}

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        content = io.BytesIO()
        self._read(content, name, offset, limit)
        return content.getvalue()

    def read_into(self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None) -> None:
        if not self._read(sink, name, 0, None):
            raise MissingError(f"{self.connection.name} has no {self.folder}/{name}")

    def upload(self, source: IO[bytes], name: str) -> None:
        self.connection.ask({"do": "write", "path": f"{self.folder}/{name}"}, source, io.BytesIO())

    def remove(self, names: Iterable[str]) -> None:
        self.connection.run(["rm", "-f", "--", *names], self.folder)

    def _read(self, sink: IO[bytes], name: str, offset: int, limit: int | None) -> bool:
        request = {"do": "read", "path": f"{self.folder}/{name}", "offset": offset, "limit": limit}
        return bool(self.connection.ask(request, io.BytesIO(), sink)["found"])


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
