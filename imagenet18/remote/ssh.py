"""A connection over SSH: paramiko's channels, or sessions of the system's ssh."""

import threading

import paramiko

from imagenet18.errors import UnreachableError
from imagenet18.remote import transport as ssh_transport
from imagenet18.remote.endpoint import Endpoint
from imagenet18.remote.openssh import Master
from imagenet18.remote.process import ProcessStream
from imagenet18.remote.rpc_client import BrokenError, RpcConnection, Stream

_PACKET = 32_000


class SshConnection(RpcConnection):
    def __init__(self, endpoint: Endpoint, python: str) -> None:
        super().__init__(str(endpoint), python)
        self.endpoint = endpoint
        self._login: ssh_transport.Login | None = None

    def close(self) -> None:
        super().close()
        with self._lock:
            if self._login:
                self._login.close()

    def _open(self, shell_line: str) -> Stream:
        if not (self._login and self._login.is_active()):
            self._login = ssh_transport.connect(self.endpoint)
        if isinstance(self._login, Master):
            return ProcessStream(self.name, self._login.command(shell_line))
        try:
            return _ChannelStream(self._login, shell_line)
        except ssh_transport.ERRORS as error:
            self._login.close()
            raise UnreachableError(f"{self.endpoint} opened no session: {error}") from error


class _ChannelStream(Stream):
    def __init__(self, transport: paramiko.Transport, shell_line: str) -> None:
        self._transport = transport
        # paramiko's wait for a command to be accepted has no limit of its own.
        limit = threading.Timer(2 * ssh_transport.STEP_SECONDS, transport.close)
        limit.daemon = True
        limit.start()
        try:
            channel = transport.open_session(timeout=ssh_transport.STEP_SECONDS)
            channel.set_combine_stderr(True)  # left unread, it would fill up and stall the rest
            channel.exec_command(shell_line)
        finally:
            limit.cancel()
        self._channel = ssh_transport.BufferedChannel(channel)

    def send(self, data: bytes) -> None:
        self._channel.settimeout(self.timeout)
        try:
            for start in range(0, len(data), _PACKET):  # sendall copies what is left at each packet
                self._channel.sendall(data[start : start + _PACKET])
        except ssh_transport.ERRORS as error:
            raise BrokenError from error

    def recv(self, size: int) -> bytes:
        self._channel.settimeout(self.timeout)
        try:
            return self._channel.recv(size)
        except ssh_transport.ERRORS as error:
            raise BrokenError from error

    def close(self) -> None:
        try:
            self._channel.close()
        except ssh_transport.ERRORS:
            self._transport.close()

    def post_mortem(self) -> tuple[int | None, str]:
        if self._channel.eof_received and self._transport.is_active():
            self._channel.status_event.wait(1)
            return self._channel.exit_status, ""
        self._transport.close()
        return None, ""
