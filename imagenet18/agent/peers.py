"""Relays messages between a run's agents through node 0's, so that they need no launcher.

A message is one line: a word, a node's rank, and the run's token.
"""

import hmac
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal

from imagenet18.formats.job import NodeJob

Word = Literal[
    "hello", "ready", "go", "ping", "stop", "unstarted", "stalled", "failed", "lost", "bye"
]

SILENCE_SECONDS = 45
_PING_SECONDS = 2
_LONGEST_MESSAGE = 1024
_MOST_STRANGERS = 128  # connections that have not shown the token


def listen(job: NodeJob) -> tuple[NodeJob, socket.socket]:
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
            return job.with_master(job.master_addr, port), listener
    raise SystemExit(f"no two neighbouring ports are free from {job.master_port} up")


@dataclass
class _Link:
    node: int | None  # None until the other end has shown the token
    last_heard: float = field(default_factory=time.monotonic)
    unread: bytes = b""
    ready: bool = False
    finished: bool = False


class Peers:
    def __init__(self, job: NodeJob, listener: socket.socket | None) -> None:
        self._job = job
        self._listener = listener
        self._links: dict[socket.socket, _Link] = {}
        self._pinged = 0.0
        self.ready = False  # node 0 sends "go" once every node is ready
        self.heard: dict[str, int] = {}  # each word heard, with the first node that it was about

    @property
    def absent(self) -> list[int]:
        expected = range(1, self._job.machines) if self._listener else [0]
        present = {link.node for link in self._links.values()}
        return [node for node in expected if node not in present]

    def broadcast(self, word: Word) -> None:
        self._relay(word, self._job.node)

    def exchange(self, wait: float) -> None:
        """Reads the messages that arrive within `wait` seconds, and sends those that are due."""
        if not self._listener and not self._links and "go" not in self.heard:
            self._connect()
        with selectors.DefaultSelector() as selector:
            for connection in [*self._links, *filter(None, [self._listener])]:
                selector.register(connection, selectors.EVENT_READ, connection)
            readable = [key.data for key, _ in selector.select(wait)]
        for ready in readable:
            if self._listener and ready is self._listener:
                with suppress(OSError):
                    self._add(self._listener.accept()[0], node=None)
            else:
                self._receive(ready)

        strangers = [connection for connection, link in self._links.items() if link.node is None]
        for connection in strangers[:-_MOST_STRANGERS]:
            self._drop(connection)
        now = time.monotonic()
        for connection, link in list(self._links.items()):
            if now - link.last_heard > SILENCE_SECONDS:
                self._drop(connection)
        waiting = self.ready and "go" not in self.heard
        if waiting and not self._listener:
            self._send("ready", self._job.node)
        elif waiting and sum(link.ready for link in self._links.values()) == self._job.machines - 1:
            self.broadcast("go")
        elif now - self._pinged > _PING_SECONDS:
            self._pinged = now
            self._send("ping", self._job.node)

    def close(self) -> None:
        self._send("bye", self._job.node)
        for connection in [*self._links, *filter(None, [self._listener])]:
            connection.close()

    def _connect(self) -> None:
        with suppress(OSError):
            address = (self._job.master_addr, self._job.agent_port)
            self._add(socket.create_connection(address, timeout=2), node=0)
            self._send("hello", self._job.node)

    def _add(self, connection: socket.socket, node: int | None) -> None:
        connection.settimeout(2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links[connection] = _Link(node)

    def _receive(self, connection: socket.socket) -> None:
        link = self._links[connection]
        try:
            received = connection.recv(65536)
        except OSError:
            received = b""
        *lines, link.unread = (link.unread + received).split(b"\n")
        understood = all(self._handle(link, line) for line in lines)
        if not received or not understood or len(link.unread) > _LONGEST_MESSAGE:
            self._drop(connection)

    def _handle(self, link: _Link, line: bytes) -> bool:
        parts = line.split()
        if len(parts) != 3 or not hmac.compare_digest(parts[2], self._job.token.encode()):
            return False
        word = parts[0].decode()
        node = int(parts[1])
        link.last_heard = time.monotonic()
        if word == "hello":
            link.node = node
        elif word == "ready":
            link.ready = True
        elif word == "bye":
            link.finished = True
        elif word != "ping":
            self._relay(word, node)
        return True

    def _drop(self, connection: socket.socket) -> None:
        link = self._links.pop(connection)
        connection.close()
        if link.node is not None and not link.finished:
            self._relay("lost", link.node)

    def _relay(self, word: str, node: int) -> None:
        if word not in self.heard:
            self.heard[word] = node
            self._send(word, node)

    def _send(self, word: str, node: int) -> None:
        for connection, link in self._links.items():
            if link.node is not None:
                with suppress(OSError):  # the next read finds the link closed
                    connection.sendall(f"{word} {node} {self._job.token}\n".encode())
