"""Logs in with paramiko: to the nodes that we rent, and from a computer that has no ssh."""

import io
import logging
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from imagenet18.errors import UnreachableError
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint, expand_tokens, relay_command
from imagenet18.remote.rpc_client import BrokenError, Stream, last_lines

_STEP_SECONDS = 15
_ERRORS = (OSError, EOFError, paramiko.SSHException)
_HANDSHAKE_TRIES = 3  # a busy sshd drops some new connections
_WINDOW = 32 << 20  # the default 2 MiB allows only 40 MB/s at a round trip of 50 ms
_PACKET = 32_000

# Its thread logs each failure with a traceback, and we report them ourselves.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_gateways: dict[Endpoint, "Client"] = {}
_gateway_locks: defaultdict[Endpoint, threading.Lock] = defaultdict(threading.Lock)
_asking = threading.Lock()


class Client(paramiko.SSHClient):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.endpoint = endpoint
        self.set_missing_host_key_policy(_KnownHosts(endpoint, self.get_host_keys()))

    @property
    def transport(self) -> paramiko.Transport:
        transport = self.get_transport()
        if not transport:
            raise EOFError("the connection is closed")
        return transport

    def is_active(self) -> bool:
        return bool(self.get_transport()) and self.transport.is_active()

    def start(self, shell_line: str) -> Stream:
        try:
            return _ChannelStream(self.transport, shell_line)
        except _ERRORS as error:
            self.close()
            raise UnreachableError(f"{self.endpoint} opened no session: {error}") from error


def connect(endpoint: Endpoint) -> Client:
    """Logs in, or raises UnreachableError. A jump host that ssh reaches must have its master."""
    attempt = 0
    while True:
        attempt += 1
        stream = None
        try:
            stream = _open_stream(endpoint)
            return _log_in(endpoint, stream)
        except _ERRORS as error:
            said = stream.complaint() if isinstance(stream, _Relay) else ""
            dropped = isinstance(error, ConnectionResetError | EOFError) or "banner" in str(error)
            if said or not dropped or attempt == _HANDSHAKE_TRIES:
                reason = getattr(error, "strerror", None) or str(error) or "the connection closed"
                raise UnreachableError(f"cannot reach {endpoint}: {said or reason}") from error
        time.sleep(attempt * random.uniform(0.2, 0.6))


def _open_stream(endpoint: Endpoint) -> Any:
    """Returns what leads to the SSH port, and behaves as a socket."""
    if endpoint.jump and endpoint.jump.openssh:
        return _Relay(relay_command(endpoint.jump, endpoint, batch=True))
    if endpoint.jump:
        return _open_tunnel(endpoint.jump, endpoint)
    if endpoint.proxy_command:
        line = expand_tokens(endpoint.proxy_command, endpoint, endpoint.address)
        return _Relay(["sh", "-c", f"exec {line}"])
    connection = socket.create_connection((endpoint.address, endpoint.port), _STEP_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _open_tunnel(jump: Endpoint, target: Endpoint) -> "BufferedChannel":
    with _gateway_locks[jump]:
        if jump not in _gateways or not _gateways[jump].is_active():
            _gateways[jump] = connect(jump)
        gateway = _gateways[jump].transport
    try:
        place = (target.address, target.port)
        channel = gateway.open_channel("direct-tcpip", place, ("", 0), timeout=_STEP_SECONDS)
    except paramiko.ChannelException:
        raise
    except _ERRORS:
        _close_if_silent(gateway)  # more often it is the host behind it that does not answer
        raise
    return BufferedChannel(channel)


def _close_if_silent(gateway: paramiko.Transport) -> None:
    try:
        gateway.open_session(timeout=_STEP_SECONDS).close()
    except paramiko.ChannelException:
        pass  # it refused, so it is alive
    except _ERRORS:
        gateway.close()


def _log_in(endpoint: Endpoint, stream: Any) -> Client:
    client, is_rented = Client(endpoint), bool(endpoint.key_alias)
    try:
        client.connect(
            endpoint.key_alias or endpoint.address.lower(),  # the name in known_hosts
            22 if is_rented else endpoint.port,
            endpoint.user,
            pkey=_load_key(endpoint.key_file) if endpoint.key_file else None,
            allow_agent=not is_rented,
            look_for_keys=not is_rented,
            sock=stream,
            timeout=2 * _STEP_SECONDS,
            banner_timeout=_STEP_SECONDS,
            auth_timeout=_STEP_SECONDS,
            channel_timeout=_STEP_SECONDS,
            transport_factory=_Transport,
        )
    except BaseException as error:
        transport = client.get_transport()
        client.close()
        stream.close()
        if isinstance(error, paramiko.BadHostKeyException):
            raise RefusedError(
                f"the host key of {endpoint} has changed: {error.key.fingerprint} is not the key "
                f"in {_known_hosts(endpoint)}. Someone may be listening in",
                "if you know that the host was reinstalled, remove its line",
            ) from error
        if isinstance(error, paramiko.SSHException) and transport and transport.initial_kex_done:
            raise RefusedError(
                f"{endpoint} accepted none of the keys offered: {error}",
                "" if is_rented else "give --ssh-key FILE, or install OpenSSH's client",
            ) from error
        raise
    client.transport.set_keepalive(30)  # for routers that forget a quiet connection
    return client


def _load_key(path: str) -> paramiko.PKey:
    try:
        return paramiko.PKey.from_path(path)
    except Exception as error:  # each kind of key fails in a way of its own
        reason = getattr(error, "strerror", None) or error
        fix = "a key with a passphrase, or of a rarer kind, needs your agent or OpenSSH's client"
        raise RefusedError(f"cannot load {path}: {reason}", fix) from error


def _known_hosts(endpoint: Endpoint) -> Path:
    return Path(endpoint.known_hosts or Path.home() / ".ssh/known_hosts")


class _Transport(paramiko.Transport):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["default_window_size"] = _WINDOW
        super().__init__(*arguments, **options)
        offered = self.get_security_options()
        offered.ciphers = sorted(offered.ciphers, key=lambda name: "gcm" not in name)  # quickest

    def auth_interactive_dumb(self, *arguments: Any, **options: Any) -> list[str]:
        """Refuses a second factor, which paramiko would ask for on stdout and echo."""
        raise paramiko.AuthenticationException("it asks for a second factor")


class _KnownHosts(paramiko.MissingHostKeyPolicy):
    """Gives a client the known keys, and asks the user about any other."""

    def __init__(self, endpoint: Endpoint, known: paramiko.HostKeys) -> None:
        self._endpoint, self._path = endpoint, _known_hosts(endpoint)
        self._text = self._path.read_text("utf-8-sig", "replace") if self._path.is_file() else ""
        self._revoked = " ".join(re.findall(r"^\s*@revoked.*", self._text, re.MULTILINE))
        for line in self._text.splitlines():  # paramiko's own reader fails on one odd line
            with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
                entry = None if line.lstrip().startswith("#") else HostKeyEntry.from_line(line)
                if entry and entry.key.get_base64() not in self._revoked:
                    for name in entry.hostnames:
                        known.add(name, entry.key.get_name(), entry.key)

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        if key.get_base64() in self._revoked:
            raise RefusedError(f"the host key of {self._endpoint} is marked as revoked")
        with _asking:
            if self._endpoint.key_alias or not self._is_trusted(key):
                raise RefusedError(
                    f"the host key of {self._endpoint} is unknown: {key.fingerprint}",
                    "run this in a terminal and check it, or give --known-hosts FILE",
                )
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("a") as file:
                if self._text and not self._text.endswith("\n"):
                    file.write("\n")
                file.write(f"{hostname} {key.get_name()} {key.get_base64()}\n")

    def _is_trusted(self, key: paramiko.PKey) -> bool:
        if not sys.stdin.isatty():
            return False
        question = f"{self._endpoint} has an unknown host key, {key.fingerprint}. Trust it? [y/N] "
        print(question, end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


class _Relay(socket.socket):
    """A socket to a command's input and output. paramiko's ProxyCommand misses their end."""

    def __init__(self, argv: list[str]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the socket)
        with theirs:
            process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
        weakref.finalize(self, _end_relay, process, self._errors)

    def complaint(self) -> str:
        return last_lines(self._errors)


def _end_relay(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    errors.close()
    process.kill()
    process.wait()


class BufferedChannel:
    """Drains a channel at each read, since paramiko copies its remaining buffer on every one."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel, self._unread = channel, io.BytesIO()

    def recv(self, size: int) -> bytes:
        data = self._unread.read(size)
        if data:
            return data
        self._unread = io.BytesIO(self._channel.recv(_WINDOW))
        return self._unread.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)


class _ChannelStream(Stream):
    def __init__(self, transport: paramiko.Transport, shell_line: str) -> None:
        self._transport = transport
        # paramiko's wait for a command to be accepted has no limit of its own.
        limit = threading.Timer(2 * _STEP_SECONDS, transport.close)
        limit.daemon = True
        limit.start()
        try:
            channel = transport.open_session(timeout=_STEP_SECONDS)
            channel.set_combine_stderr(True)  # left unread, it would fill up and stall the rest
            channel.exec_command(shell_line)
        finally:
            limit.cancel()
        self._channel = BufferedChannel(channel)

    def send(self, data: bytes) -> None:
        self._channel.settimeout(self.timeout)
        try:
            for start in range(0, len(data), _PACKET):  # sendall copies what is left at each packet
                self._channel.sendall(data[start : start + _PACKET])
        except _ERRORS as error:
            raise BrokenError from error

    def recv(self, size: int) -> bytes:
        self._channel.settimeout(self.timeout)
        try:
            return self._channel.recv(size)
        except _ERRORS as error:
            raise BrokenError from error

    def close(self) -> None:
        try:
            self._channel.close()
        except _ERRORS:
            self._transport.close()

    def post_mortem(self) -> tuple[int | None, str]:
        if self._channel.eof_received and self._transport.is_active():
            self._channel.status_event.wait(1)
            return self._channel.exit_status, ""
        self._transport.close()
        return None, ""
