"""Lets a job's agents talk to each other, so that they need no launcher and no shared store.

Node 0's agent passes every message on to all. A message is a line of JSON, with the job's token.
"""

import hmac
import json
import os
import selectors
import socket
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.files import replacing
from imagenet18.formats.job import Job
from imagenet18.store.base import MissingError

# What a node says of an attempt, in the order that it may.
Word = Literal["files", "restored", "ready", "stop", "unstarted", "stalled", "failed", "outcome"]

SILENCE_SECONDS = 45
_PING_SECONDS = 2
_LONGEST_GREETING = 1024
_MOST_STRANGERS = 128  # connections that have not shown the token


def listen(job: Job) -> tuple[Job, socket.socket]:
    """Finds two free ports from the job's up. Listening on the second reserves both.

    The first is tried only once the pair is ours, since another run may be about to bind it.
    """
    alone = job.master_addr == "127.0.0.1" or job.machines == 1
    host = "127.0.0.1" if alone else ""
    family = socket.AF_INET6 if ":" in job.master_addr and not alone else socket.AF_INET
    for port in range(job.master_port, job.master_port + 1000, 2):
        with suppress(OSError), ExitStack() as on_error:
            listener = on_error.enter_context(socket.create_server((host, port + 1), family=family))
            socket.create_server((host, port)).close()
            on_error.pop_all()
            return replace(job, master_port=port), listener
    raise Error(f"no two neighbouring ports are free from {job.master_port} up")


class _Message(NamedTuple):
    word: str
    node: int
    attempt: int = 0  # "hello", "ping" and "gone" are of no one attempt
    content: Any = None


@dataclass
class _Link:
    node: int | None  # None until the other end has shown the token
    last_heard: float = field(default_factory=time.monotonic)
    unread: bytes = b""


class Peers:
    """One thread calls `exchange`. Any may speak and listen."""

    def __init__(self, job: Job, listener: socket.socket | None) -> None:
        self._job = job
        self._listener = listener
        self._links: dict[socket.socket, _Link] = {}
        self._heard: defaultdict[tuple[str, int], dict[int, Any]] = defaultdict(dict)
        self._lock = threading.RLock()
        self._pinged = 0.0
        self.address = job.master_addr  # at which the other nodes reach this one

    @property
    def gone(self) -> set[int]:
        """The nodes that have left, or with which contact was lost."""
        with self._lock:
            return set(self._heard["gone", 0])

    @property
    def absent(self) -> list[int]:
        """The nodes that this one expects a connection with, and has never had."""
        expected = range(1, self._job.machines) if self._listener else [0]
        known = {link.node for link in self._links.values()} | self.gone
        return [node for node in expected if node not in known]

    def heard(self, word: Word, attempt: int) -> dict[int, Any]:
        """Returns the nodes that have said a word, each with what it added."""
        with self._lock:
            return dict(self._heard[word, attempt])

    def say(self, word: Word, attempt: int, content: Any = None) -> None:
        self._spread(_Message(word, self._job.node, attempt, content))

    def give_up_on(self, node: int) -> None:
        self._spread(_Message("gone", node))

    def exchange(self, wait: float) -> None:
        """Reads the messages that arrive within `wait` seconds, and keeps the connections up."""
        if not self._listener and self.absent:
            self._connect()
        with selectors.DefaultSelector() as selector:
            for connection in [*self._links, *filter(None, [self._listener])]:
                selector.register(connection, selectors.EVENT_READ, connection)
            readable = [key.data for key, _ in selector.select(wait)]
        with self._lock:
            for ready in readable:
                if self._listener and ready is self._listener:
                    with suppress(OSError):
                        self._add(self._listener.accept()[0], node=None)
                else:
                    self._receive(ready)
            self._drop_idle_links()
            if time.monotonic() - self._pinged > _PING_SECONDS:
                self._pinged = time.monotonic()
                self._send_to_all(_Message("ping", self._job.node))

    def close(self) -> None:
        with self._lock:
            for connection in [*self._links, *filter(None, [self._listener])]:
                connection.close()
            self._links.clear()

    def _connect(self) -> None:
        address = (self._job.master_addr, self._job.agent_port)
        with suppress(OSError):
            connection = socket.create_connection(address, timeout=2)
            with self._lock:
                self._add(connection, node=0)
                self._send(connection, _Message("hello", self._job.node))
                self._greet(connection)

    def _add(self, connection: socket.socket, node: int | None) -> None:
        connection.settimeout(2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links[connection] = _Link(node)

    def _greet(self, connection: socket.socket) -> None:
        """Tells a new peer all that was said before it came."""
        self.address = connection.getsockname()[0]
        for (word, attempt), nodes in self._heard.items():
            for node, content in nodes.items():
                self._send(connection, _Message(word, node, attempt, content))

    def _receive(self, connection: socket.socket) -> None:
        link = self._links[connection]
        try:
            received = connection.recv(1 << 16)
        except OSError:
            received = b""
        *lines, link.unread = (link.unread + received).split(b"\n")
        understood = all(self._handle(connection, line) for line in lines)
        is_flood = link.node is None and len(link.unread) > _LONGEST_GREETING
        if not received or not understood or is_flood:
            self._drop(connection)

    def _handle(self, connection: socket.socket, line: bytes) -> bool:
        text = _without_token(line, self._job.token)
        if not text:
            return False
        link, message = self._links[connection], _Message(*json.loads(text))
        link.last_heard = time.monotonic()
        if message.word == "hello":
            link.node = message.node
            self._greet(connection)
        elif message.word != "ping":
            self._spread(message)
        return True

    def _drop_idle_links(self) -> None:
        strangers = [connection for connection, link in self._links.items() if link.node is None]
        for connection in strangers[:-_MOST_STRANGERS]:
            self._drop(connection)
        for connection, link in list(self._links.items()):
            if time.monotonic() - link.last_heard > SILENCE_SECONDS:
                self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        link = self._links.pop(connection)
        connection.close()
        if link.node is not None:
            self.give_up_on(link.node)

    def _spread(self, message: _Message) -> None:
        with self._lock:
            nodes = self._heard[message.word, message.attempt]
            if message.node not in nodes:
                nodes[message.node] = message.content
                if self._listener or message.node == self._job.node:
                    self._send_to_all(message)

    def _send_to_all(self, message: _Message) -> None:
        for connection, link in self._links.items():
            if link.node is not None:
                self._send(connection, message)

    def _send(self, connection: socket.socket, message: _Message) -> None:
        with suppress(OSError):  # the next read finds the link closed
            connection.sendall(f"{self._job.token} {json.dumps(message)}\n".encode())


@contextmanager
def serving(files: Mapping[str, Path], address: str, token: str) -> Iterator[int]:
    """Lets the other agents read these files, and no others. Yields the port."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = SILENCE_SECONDS

        def handle(self) -> None:
            with suppress(OSError):  # the reader finds the answer too short
                request = _without_token(self.rfile.readline(1 << 16), token)
                if request:
                    _answer(files.get(json.loads(request)), self.connection)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        daemon_threads = True
        request_queue_size = socket.SOMAXCONN

    with Server((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _answer(path: Path | None, connection: socket.socket) -> None:
    """Sends the file's size on a line, or -1 if there is none, and then its content."""
    if not (path and path.is_file()):
        connection.sendall(b"-1\n")
        return
    with path.open("rb") as file:
        connection.sendall(b"%d\n" % os.fstat(file.fileno()).st_size)
        connection.sendfile(file)


class PeerFiles(NamedTuple):
    """The files that another agent is `serving`."""

    address: str
    port: int
    token: str

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        return b"".join(self._blocks(name))[offset:][:limit]

    def download(self, name: str, destination: Path) -> None:
        with replacing(destination) as tmp, tmp.open("wb") as file:
            file.writelines(self._blocks(name))

    def _blocks(self, name: str) -> Iterator[bytes]:
        try:
            with socket.create_connection((self.address, self.port), SILENCE_SECONDS) as connection:
                connection.sendall(f"{self.token} {json.dumps(name)}\n".encode())
                with connection.makefile("rb") as answer:
                    yield from _read_answer(answer, name)
        except (OSError, ValueError, EOFError) as error:
            raise UnreachableError(f"{self.address}, port {self.port}: {error}") from error


def _read_answer(answer: IO[bytes], name: str) -> Iterator[bytes]:
    left = int(answer.readline())
    if left < 0:
        raise MissingError(f"{name} has gone")
    while left:
        block = answer.read(min(left, 1 << 20))
        if not block:
            raise EOFError(f"{name} was cut short")
        left -= len(block)
        yield block


def _without_token(line: bytes, token: str) -> bytes:
    """Returns the rest of a line that begins with the token, or else nothing."""
    shown, _, rest = line.partition(b" ")
    return rest if hmac.compare_digest(shown, token.encode()) else b""
