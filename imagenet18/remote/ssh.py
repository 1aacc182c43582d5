"""A connection over SSH, which is opened when needed and again when it breaks."""

import io
import json
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import paramiko

from imagenet18.errors import Error, UnreachableError
from imagenet18.remote import rpc_server
from imagenet18.remote import transport as ssh_transport
from imagenet18.remote.connection import Connection, RefusedError, Result
from imagenet18.remote.endpoint import Endpoint
from imagenet18.store.base import FileInfo, MissingError, Store

_SILENCE_SECONDS = 20
_RECONNECT_SECONDS = 3  # sshd penalises an address that connects too often
_PACKET = 32_000


class SshConnection(Connection):
    def __init__(self, endpoint: Endpoint, python: str) -> None:
        self.endpoint = endpoint
        self._python = python
        self._lock = threading.Lock()
        self._transport: paramiko.Transport | None = None
        self._idle: list[_Session] = []
        self._failure: tuple[float, UnreachableError] | None = None

    def _run(self, argv: list[str], cwd: str | None, stdin: bytes, timeout: float) -> Result:
        request = {"do": "run", "argv": argv, "cwd": cwd, "timeout": timeout}
        output = io.BytesIO()
        head = self.ask(request, io.BytesIO(stdin), output, timeout=timeout)
        both = output.getvalue()
        return Result(head["status"], both[: head["split"]], both[head["split"] :])

    def files(self, folder: str) -> "SshStore":
        return SshStore(self, folder)

    def close(self) -> None:
        with self._lock:
            self._idle.clear()
            if self._transport:
                self._transport.close()

    def ask(
        self, request: dict[str, Any], body: IO[bytes], answer: IO[bytes], timeout: float = 0
    ) -> dict[str, Any]:
        """Sends a request. Each is safe to repeat, so a stale connection gets a second try."""
        while True:
            session, fresh = self._session()
            try:
                head = session.ask(request, body, answer, timeout + _SILENCE_SECONDS)
                break
            except _BrokenError as error:
                self.close()
                if fresh:
                    raise UnreachableError(f"{self.endpoint} stopped answering") from error
        self._idle.append(session)
        if "error" in head:
            raise Error(f"on {self.endpoint}: {head['error']}")
        return head

    def _session(self) -> tuple["_Session", bool]:
        with self._lock:
            if self._idle:
                return self._idle.pop(), False
            if self._failure and time.monotonic() - self._failure[0] < _RECONNECT_SECONDS:
                raise self._failure[1]
            try:
                return self._open_session(), True
            except UnreachableError as error:
                self._failure = time.monotonic(), error
                raise

    def _open_session(self) -> "_Session":
        if not (self._transport and self._transport.is_active()):
            self._transport = ssh_transport.connect(self.endpoint)
        # paramiko's wait for a command to be accepted has no limit of its own.
        limit = threading.Timer(4 * ssh_transport.STEP_SECONDS, self._transport.close)
        limit.daemon = True
        limit.start()
        try:
            return _Session(self._transport, self._python, self.endpoint)
        except ssh_transport.ERRORS as error:
            self._transport.close()
            raise UnreachableError(f"{self.endpoint} opened no session: {error}") from error
        finally:
            limit.cancel()


class _BrokenError(Exception):
    """The channel failed, as opposed to a file on this computer."""


class _Session:
    def __init__(self, transport: paramiko.Transport, python: str, endpoint: Endpoint) -> None:
        source = Path(rpc_server.__file__).read_bytes()
        self._channel = transport.open_session(timeout=ssh_transport.STEP_SECONDS)
        self._channel.settimeout(3 * ssh_transport.STEP_SECONDS)
        self._channel.set_combine_stderr(True)  # left unread, it would fill up and stall the rest
        program = "~/" + shlex.quote(python[2:]) if python[:2] == "~/" else shlex.quote(python)
        loader = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        self._channel.exec_command(f"{program} -ISc '{loader}'")
        self._incoming = io.BufferedReader(_Incoming(self._channel), 1 << 16)
        output = [b""]
        try:
            self._send(source)
        except _BrokenError as error:
            output.append(str(error).encode())
        for line in self._incoming:
            if line.strip() == rpc_server.READY:
                return
            output.append(line)
        if not transport.is_active():
            raise EOFError("the connection closed")
        raise RefusedError(
            f"{python} does not run on {endpoint}: {output[-1].decode(errors='replace').strip()}",
            "give --python, with the full path of a Python that has torch",
        )

    def ask(
        self, request: dict[str, Any], body: IO[bytes], answer: IO[bytes], timeout: float
    ) -> dict[str, Any]:
        size = body.seek(0, io.SEEK_END)
        body.seek(0)
        answer.seek(0)
        answer.truncate()
        self._channel.settimeout(timeout)
        self._send(json.dumps(request | {"size": size}).encode() + b"\n")
        for block in rpc_server.blocks(body, size):
            self._send(block)
        try:
            head: dict[str, Any] = json.loads(self._incoming.readline())
            answer.writelines(rpc_server.blocks(self._incoming, head["size"]))
        except (TimeoutError, EOFError, ValueError) as error:
            raise _BrokenError from error
        return head

    def _send(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _PACKET):  # sendall copies what is left at each packet
                self._channel.sendall(data[start : start + _PACKET])
        except ssh_transport.ERRORS as error:
            raise _BrokenError from error


class _Incoming(io.RawIOBase):
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = ssh_transport.BufferedChannel(channel)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class SshStore(Store):
    connection: SshConnection
    folder: str

    def walk(self, deep: bool = True) -> Iterator[FileInfo]:
        request = {"do": "walk", "path": self.folder, "deep": deep}
        for file in self.connection.ask(request, io.BytesIO(), io.BytesIO())["files"]:
            yield FileInfo(*file)

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        self._read(content := io.BytesIO(), name, offset, limit)
        return content.getvalue()

    def read_into(self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None) -> None:
        if not self._read(sink, name, 0, None):
            raise MissingError(f"{self.connection.endpoint} has no {self.folder}/{name}")

    def upload(self, source: IO[bytes], name: str) -> None:
        self.connection.ask({"do": "write", "path": f"{self.folder}/{name}"}, source, io.BytesIO())

    def remove(self, names: Iterable[str]) -> None:
        self.connection.run(["rm", "-f", "--", *names], self.folder)

    def _read(self, sink: IO[bytes], name: str, offset: int, limit: int | None) -> bool:
        request = {"do": "read", "path": f"{self.folder}/{name}", "offset": offset, "limit": limit}
        return bool(self.connection.ask(request, io.BytesIO(), sink)["found"])
