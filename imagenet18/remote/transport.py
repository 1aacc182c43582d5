"""Logs in with paramiko, or with the system's ssh where paramiko cannot. Every wait is bounded."""

import io
import logging
import os
import random
import shlex
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from imagenet18.debug import log
from imagenet18.errors import UnreachableError
from imagenet18.remote import host_keys, key_files, openssh
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint

STEP_SECONDS = 15
ERRORS = (OSError, EOFError, paramiko.SSHException)
_HANDSHAKE_TRIES = 3
_WINDOW = 32 << 20  # the default 2 MiB allows only 40 MB/s at a round trip of 50 ms

# Its thread logs each failure with a traceback, and we report them ourselves.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

Login = paramiko.Transport | openssh.Master

_gateways: dict[Endpoint, Login] = {}
_gateway_locks: defaultdict[Endpoint, threading.Lock] = defaultdict(threading.Lock)
_through_gateways = threading.Semaphore(8)  # sshd starts to drop connections at ten


class BufferedChannel:
    """Drains a channel at each read, since paramiko copies its remaining buffer on every one."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel, self._unread = channel, io.BytesIO()

    def recv(self, size: int) -> bytes:
        if data := self._unread.read(size):
            return data
        self._unread = io.BytesIO(self._channel.recv(_WINDOW))
        return self._unread.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)


class _NeedsOpenSshError(Exception):
    def __init__(self, prompts: bool = False) -> None:
        self.prompts = prompts  # the host is known to want more than a key


def connect(endpoint: Endpoint) -> Login:
    if openssh.is_preferred(endpoint):
        return openssh.log_in(endpoint)
    try:
        return _connect_with_paramiko(endpoint)
    except _NeedsOpenSshError as error:
        return openssh.log_in(endpoint, error.prompts)


def _connect_with_paramiko(endpoint: Endpoint) -> paramiko.Transport:
    attempt = 0
    while True:
        attempt += 1
        stream = None
        try:
            gateway = _gateway(endpoint.jump) if endpoint.jump else None
            with _through_gateways if gateway else nullcontext():
                stream = _open_stream(endpoint, gateway)
                return _handshake(endpoint, stream)
        except ERRORS as error:
            if isinstance(error, IncompatiblePeer) and endpoint.openssh:
                raise _NeedsOpenSshError from error
            dropped = isinstance(error, ConnectionResetError | EOFError) or "banner" in str(error)
            said = stream.complaint() if isinstance(stream, openssh.Relay) else ""
            if said or not dropped or attempt == _HANDSHAKE_TRIES:
                reason = getattr(error, "strerror", None) or str(error) or "the connection closed"
                raise UnreachableError(f"cannot reach {endpoint}: {said or reason}") from error
        time.sleep(attempt * random.uniform(0.2, 0.6))


def _gateway(endpoint: Endpoint) -> Login:
    with _gateway_locks[endpoint]:
        if endpoint not in _gateways or not _gateways[endpoint].is_active():
            _gateways[endpoint] = connect(endpoint)
        return _gateways[endpoint]


def _open_stream(endpoint: Endpoint, gateway: Login | None) -> Any:
    target = (endpoint.address, endpoint.port)
    if isinstance(gateway, openssh.Master):
        return openssh.Relay(gateway.endpoint, endpoint)
    if gateway:
        try:
            channel = gateway.open_channel("direct-tcpip", target, ("", 0), timeout=STEP_SECONDS)
            return BufferedChannel(channel)
        except paramiko.ChannelException:
            raise
        except ERRORS:
            _close_if_silent(gateway)  # more often it is the host behind it that does not answer
            raise
    if endpoint.proxy_command:
        return paramiko.ProxyCommand(shlex.join(["sh", "-c", f"exec {endpoint.proxy_command}"]))
    connection = socket.create_connection(target, timeout=STEP_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _close_if_silent(gateway: paramiko.Transport) -> None:
    try:
        gateway.open_session(timeout=STEP_SECONDS).close()
    except paramiko.ChannelException:
        pass  # it refused, so it is alive
    except ERRORS:
        gateway.close()


def _handshake(endpoint: Endpoint, stream: Any) -> paramiko.Transport:
    transport = paramiko.Transport(stream, default_window_size=_WINDOW)
    transport.banner_timeout = transport.auth_timeout = transport.channel_timeout = STEP_SECONDS
    # A host has keys of several kinds, and must show the kind that we know.
    known = {entry.kind for entry in host_keys.known_keys(endpoint)}
    options = transport.get_security_options()
    options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)  # the quickest
    options.key_types = sorted(
        options.key_types, key=lambda kind: ("ssh-rsa" if kind[:3] == "rsa" else kind) not in known
    )
    try:
        transport.start_client(timeout=2 * STEP_SECONDS)
        key = transport.get_remote_server_key()
        if host_keys.only_openssh_can_verify(endpoint, key.get_base64()):
            raise _NeedsOpenSshError
        host_keys.verify(endpoint, key.get_name(), key.get_base64(), key.fingerprint)
        _log_in(transport, endpoint)
    except BaseException:
        transport.close()
        raise
    transport.set_keepalive(30)  # for routers that forget a quiet connection
    return transport


def _log_in(transport: paramiko.Transport, endpoint: Endpoint) -> None:
    other_methods: list[str] = []
    for key in _keys(endpoint):
        try:
            other_methods = transport.auth_publickey(endpoint.user, key)  # a second factor
        except paramiko.BadAuthenticationType as error:
            other_methods = error.allowed_types
        except paramiko.AuthenticationException:
            pass
        if transport.is_authenticated():
            return
        if other_methods or not transport.is_active():
            break
    if endpoint.openssh:
        raise _NeedsOpenSshError(
            prompts=bool({"keyboard-interactive", "password"} & {*other_methods})
        )
    if other_methods:
        problem = f"{endpoint} asks for {' or '.join(other_methods)}, which takes OpenSSH's client"
        raise RefusedError(problem, "install it")
    raise key_files.none_accepted(endpoint, key_files.problems(endpoint, for_paramiko=True))


def _keys(endpoint: Endpoint) -> Iterator[paramiko.PKey]:
    """Yields the keys to try, the named ones first: a server allows only about six tries."""
    named = ""
    for file in map(Path, endpoint.key_files):
        with suppress(OSError):
            named += Path(f"{str(file).removesuffix('.pub')}.pub").read_text(errors="replace")
        try:
            key = paramiko.PKey.from_path(file)
        except Exception as error:  # absent, under a passphrase, or of a kind that it lacks
            log.debug("key %s is not used: %s", file, error)
            continue
        yield key
    path = os.environ.get("SSH_AUTH_SOCK", "")
    if endpoint.agent and endpoint.agent != "SSH_AUTH_SOCK":
        path = "" if endpoint.agent == "none" else os.path.expandvars(endpoint.agent)
    # paramiko's own Agent reads its socket from the environment, which all hosts' threads share.
    agent: Any = paramiko.agent.AgentSSH()
    with socket.socket(socket.AF_UNIX) as stream:
        if not path or stream.connect_ex(str(Path(path).expanduser())):
            return
        agent._connect(stream)
        keys = sorted(agent.get_keys(), key=lambda key: key.get_base64() not in named)
        restricted = endpoint.identities_only and named
        yield from (key for key in keys if not restricted or key.get_base64() in named)
