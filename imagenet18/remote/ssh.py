"""A connection over SSH. A user's host gets the system's ssh, and any other gets paramiko.

ssh logs in once for each host, and all sessions share that control master. One that the user has
running is used as it is. One that we start ends itself when idle, so none is ever told to exit.
"""

import os
import random
import re
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING

from imagenet18.debug import log
from imagenet18.errors import UnreachableError, UsageError
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint, is_private, openssh_command, path_option
from imagenet18.remote.rpc_client import ProcessStream, RpcConnection, Stream, last_lines

if TYPE_CHECKING:
    from imagenet18.remote.paramiko_client import Client

TERMINAL = "/dev/tty"  # where ssh prompts, whatever its input and output are
# Held while ssh has the terminal. A live display takes it to draw, or it would erase the prompt.
screen = threading.Lock()

_IDLE_SECONDS = 60  # until our master ends: enough for `doctor` and then `launch`
_BATCH_SECONDS = 45
_PROMPT_SECONDS = 120  # sshd's own default limit
_REFUSAL_SECONDS = 60  # between tries of a login that was refused, since sites ban such addresses
_HANDSHAKE_TRIES = 3  # a busy sshd drops some new connections
_SSH_FAILED = 255  # any other status is the remote command's


@dataclass(frozen=True)
class _Refusal:
    pattern: str  # in what ssh said
    problem: str
    fix: str
    answer_may_help: bool


_REFUSALS = (
    _Refusal(
        "REVOKED HOST KEY|revoked by file", "the host key of {} is marked as revoked", "", False
    ),
    _Refusal(
        "IDENTIFICATION HAS CHANGED",
        "the host key of {} has changed. Someone may be listening in",
        "if you know that the host was reinstalled, remove the offending line",
        False,
    ),
    _Refusal(
        "Host key verification failed",
        "the host key of {} is unknown",
        "log in once with ssh and check it, or give --known-hosts FILE",
        True,
    ),
    _Refusal(
        r"Permission denied \((?!publickey).*(keyboard-interactive|password)",
        "{} asks for a password or a second factor, which takes a terminal",
        "run this in a terminal; or set ControlMaster auto, ControlPath and ControlPersist for it "
        "in ~/.ssh/config, and log in once with ssh",
        True,
    ),
    _Refusal(
        r"Permission denied \(|Too many authentication",
        "{} accepted none of the keys offered",
        "give --ssh-key FILE; a password takes a terminal, and so does a key with a passphrase "
        "that is not in your ssh agent",
        True,
    ),
)


@dataclass
class _History:
    lock: threading.Lock = field(default_factory=threading.Lock)
    may_prompt: bool = True
    refusal: tuple[float, RefusedError] | None = None


_histories: defaultdict[Endpoint, _History] = defaultdict(_History)


class SshConnection(RpcConnection):
    def __init__(self, endpoint: Endpoint, python: str) -> None:
        super().__init__(str(endpoint), python)
        self.endpoint = endpoint
        self._client: Client | None = None

    def close(self) -> None:
        super().close()
        with self._lock:
            if self._client:
                self._client.close()

    def _open(self, shell_line: str) -> Stream:
        if self.endpoint.openssh:
            _ensure_master(self.endpoint)
            ssh = openssh_command(self.endpoint, batch=True, options=("-oLogLevel=ERROR",))
            return ProcessStream(self.name, [*ssh, shell_line])
        if not (self._client and self._client.is_active()):
            self._client = _connect_with_paramiko(self.endpoint)
        return self._client.start(shell_line)


def try_login(endpoint: Endpoint) -> None:
    """Logs in and runs nothing, as a jump host may require. Raises UnreachableError."""
    if endpoint.openssh:
        _ensure_master(endpoint)
    else:
        _connect_with_paramiko(endpoint).close()


def _connect_with_paramiko(endpoint: Endpoint) -> "Client":
    from imagenet18.remote.paramiko_client import connect

    if endpoint.jump and endpoint.jump.openssh:
        _ensure_master(endpoint.jump)
    return connect(endpoint)


def _ensure_master(endpoint: Endpoint) -> None:
    history = _histories[endpoint]
    with history.lock:
        if endpoint.live_socket():
            return
        if history.refusal and time.monotonic() - history.refusal[0] < _REFUSAL_SECONDS:
            raise history.refusal[1]
        if endpoint.jump:
            _ensure_master(endpoint.jump)
        try:
            _start_master(endpoint, history)
        except RefusedError as error:
            history.refusal = time.monotonic(), error
            raise


def _start_master(endpoint: Endpoint, history: _History) -> None:
    """Logs in, first without the terminal, since hosts can use that only one at a time."""
    assert endpoint.openssh
    can_prompt = history.may_prompt and _has_terminal()
    if not (can_prompt and endpoint.openssh.has_hardware_key):  # which waits for a touch, unseen
        said = _log_in_silently(endpoint)
        if said is None:
            return
        refusal = next((each for each in _REFUSALS if re.search(each.pattern, said)), None)
        if not refusal:
            raise UnreachableError(f"cannot reach {endpoint}: {_gist(said) or 'ssh timed out'}")
        if not (can_prompt and refusal.answer_may_help):
            raise RefusedError(f"{refusal.problem.format(endpoint)}: {_gist(said)}", refusal.fix)

    with screen, Path(TERMINAL).open("wb", 0) as terminal:
        terminal.write(f"\nLogging in to {endpoint}\n".encode())
        if _run_master(endpoint, terminal, batch=False):  # a second factor instructs on stderr
            return
    history.may_prompt = False  # unanswered pushes to a phone can lock an account
    raise RefusedError(
        f"ssh did not log in to {endpoint}, as shown above",
        "check that ssh alone logs in, then run this again",
    )


def _log_in_silently(endpoint: Endpoint) -> str | None:
    """Starts a master. Returns what ssh said, if that failed."""
    for attempt in range(_HANDSHAKE_TRIES):
        time.sleep(attempt * random.uniform(0.2, 0.6))
        with tempfile.TemporaryFile() as errors:
            if _run_master(endpoint, errors, batch=True):
                return None
            said = last_lines(errors, 30)
        log.debug("ssh to %s: %s", endpoint, said)
        if not re.search("Connection (closed|reset) by", said):
            break
        if endpoint.jump or endpoint.proxy_command:
            complaint = _proxy_complaint(endpoint)
            if complaint:
                return complaint
    return said


def _proxy_complaint(endpoint: Endpoint) -> str:
    """Tries a plain login, since ssh discards what a master's proxy writes to stderr."""
    ssh = openssh_command(endpoint, batch=True, options=("-oLogLevel=INFO",))
    with tempfile.TemporaryFile() as errors, suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            [*ssh, "true"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            timeout=_BATCH_SECONDS,
            start_new_session=True,
        )
        if done.returncode == _SSH_FAILED:
            return last_lines(errors, 30)
    return ""


def _run_master(endpoint: Endpoint, errors: IO[bytes], batch: bool) -> bool:
    """Runs ssh until it has logged in or given up. Returns whether a master now listens."""
    assert endpoint.openssh
    socket = endpoint.openssh.our_socket
    socket.parent.mkdir(mode=0o700, exist_ok=True)
    if not is_private(socket.parent):
        raise UsageError(
            f"{socket.parent} is open to other users, who could take over a login",
            "remove it, or set XDG_RUNTIME_DIR to a folder of your own",
        )
    options = (
        "-N",
        "-oControlMaster=auto",
        path_option("ControlPath", str(socket)),
        f"-oControlPersist={_IDLE_SECONDS}",
        "-oLogLevel=INFO",  # it leaves out some reasons at any lower level
    )
    process = subprocess.Popen(
        openssh_command(endpoint, batch=batch, options=options),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        start_new_session=batch,
    )
    deadline = time.monotonic() + (_BATCH_SECONDS if batch else _PROMPT_SECONDS)
    try:
        # ssh forks into the background once logged in, unless another command's master came first.
        while process.poll() is None and time.monotonic() < deadline:
            if endpoint.live_socket():
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)
    finally:
        process.terminate()  # on which it turns the terminal's echo back on
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        process.kill()
    return bool(endpoint.live_socket())


def _gist(said: str) -> str:
    """Returns ssh's last words on one line, without its alarm for a changed key."""
    lines = [line for line in said.splitlines() if line and not line.startswith("@")]
    offending = [line for line in lines if line.startswith("Offending")]
    return "; ".join(offending or lines[-4:])


def _has_terminal() -> bool:
    """Whether there is a terminal, and we are not a background job, which a prompt would stop."""
    if not (os.isatty(0) or os.isatty(2)):  # a script has taken both
        return False
    try:
        descriptor = os.open(TERMINAL, os.O_RDWR)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    finally:
        os.close(descriptor)
