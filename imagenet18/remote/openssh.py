"""Logs in with the system's ssh, once a host: all sessions then share one control master.

A master that the user has running is used as it is. One that we start ends itself when idle, so
none is ever told to exit.
"""

import re
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from imagenet18.debug import log
from imagenet18.errors import UnreachableError
from imagenet18.remote import control_socket, host_keys, key_files, prompts
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint, openssh_command, path_option, relay_command
from imagenet18.remote.process import last_lines

_IDLE_SECONDS = 60  # until our master ends: enough for `doctor` and then `launch`
_BATCH_SECONDS = 45
_PROMPT_SECONDS = 120  # sshd's own default limit
_REFUSAL_SECONDS = 60  # between tries of a login that was refused, since sites ban such addresses
_MASTER = ("-N", "-oControlMaster=auto", "-oConnectTimeout=15", "-oServerAliveInterval=15")
_LOG_IN_FIRST = (
    "run this in a terminal; or set ControlMaster auto, ControlPath and ControlPersist for it "
    "in ~/.ssh/config, and log in once with ssh"
)


@dataclass(frozen=True)
class Master:
    """A login that a control master holds."""

    endpoint: Endpoint

    def command(self, shell_line: str) -> list[str]:
        quiet = ("-oLogLevel=ERROR",)
        return [*openssh_command(self.endpoint, batch=True, options=quiet), shell_line]

    def is_active(self) -> bool:
        return bool(self.endpoint.live_socket())

    def close(self) -> None:
        """Does nothing: other commands may be using the master."""


class Relay(socket.socket):
    """A socket to the target's SSH port, through a jump host's master."""

    def __init__(self, jump: Endpoint, target: Endpoint) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the socket)
        with theirs:
            process = subprocess.Popen(
                relay_command(jump, target, batch=True),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
        weakref.finalize(self, _end_relay, process, self._errors)

    def complaint(self) -> str:
        return last_lines(self._errors)


@dataclass
class _History:
    lock: threading.Lock = field(default_factory=threading.Lock)
    logged_in: bool = False
    may_prompt: bool = True
    refusal: tuple[float, RefusedError] | None = None


_histories: defaultdict[Endpoint, _History] = defaultdict(_History)


def is_preferred(endpoint: Endpoint) -> bool:
    if not endpoint.openssh:
        return False
    history = _histories[endpoint]
    needed_before = history.logged_in or history.refusal
    return bool(endpoint.openssh.required or needed_before or endpoint.live_socket())


def log_in(endpoint: Endpoint, expect_prompt: bool = False) -> Master:
    """Finds a master, or starts one."""
    history = _histories[endpoint]
    with history.lock:
        if endpoint.live_socket():
            return Master(endpoint)
        if history.refusal and time.monotonic() - history.refusal[0] < _REFUSAL_SECONDS:
            raise history.refusal[1]
        if endpoint.jump:
            log_in(endpoint.jump)
        control_socket.make_folder(endpoint.private_socket)
        try:
            _start_master(endpoint, history, expect_prompt or key_files.has_hardware_key(endpoint))
        except RefusedError as error:
            history.refusal = time.monotonic(), error
            raise
        history.logged_in = True
    return Master(endpoint)


def _start_master(endpoint: Endpoint, history: _History, expect_prompt: bool) -> None:
    """Tries without the terminal first, since hosts can use that only one at a time."""
    can_prompt = history.may_prompt and prompts.can_prompt()
    if not (can_prompt and expect_prompt):
        with tempfile.TemporaryFile() as errors:
            if _run_master(endpoint, errors, batch=True):
                return
            said = last_lines(errors, 30)
        log.debug("ssh to %s: %s", endpoint, said)
        error, answer_may_help = _diagnose(endpoint, said)
        if not (can_prompt and answer_may_help):
            raise error
    with prompts.one_at_a_time, prompts.screen, Path(prompts.TERMINAL).open("wb", 0) as terminal:
        terminal.write(f"\nLogging in to {endpoint}\n".encode())
        # A second factor's instructions come on ssh's stderr.
        if _run_master(endpoint, terminal, batch=False):
            return
    history.may_prompt = False  # unanswered pushes to a phone can lock an account
    reasons = key_files.problems(endpoint, for_paramiko=False)
    raise RefusedError(
        "; ".join([f"ssh did not log in to {endpoint}, as shown above", *reasons]),
        "check that ssh alone logs in, then run this again",
    )


def _run_master(endpoint: Endpoint, errors: IO[bytes], batch: bool) -> bool:
    options = [*_MASTER, path_option("ControlPath", str(endpoint.private_socket))]
    options += [f"-oControlPersist={_IDLE_SECONDS}", f"-oLogLevel={'ERROR' if batch else 'INFO'}"]
    if host_keys.known_keys(endpoint):  # or ssh would take a key of another kind for a new one
        options.append("-oStrictHostKeyChecking=yes")
    elif endpoint.on_unknown_key == "accept":
        options.append("-oStrictHostKeyChecking=accept-new")
    process = subprocess.Popen(
        openssh_command(endpoint, batch=batch, options=tuple(options)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        start_new_session=batch,
    )
    deadline = time.monotonic() + (_BATCH_SECONDS if batch else _PROMPT_SECONDS)
    try:
        # ssh forks into the background once logged in, unless another command's master came first.
        while process.poll() is None and time.monotonic() < deadline:
            if endpoint.private_socket.exists() and endpoint.live_socket():
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)
    finally:
        process.terminate()  # on which it turns the terminal's echo back on
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        process.kill()
    return bool(endpoint.live_socket())


def _diagnose(endpoint: Endpoint, said: str) -> tuple[UnreachableError, bool]:
    """Returns the error for what ssh said, and whether an answer from the user could mend it."""
    if offending := re.search(r"Offending .* in (.*):(\d+)", said):
        shown = re.search(r"SHA256:[\w+/]+", said)
        place = f"{offending[1]}, line {offending[2]}"
        return host_keys.changed(endpoint, shown[0] if shown else "it", place), False
    if "revoked" in said.lower():
        return RefusedError(f"the host key of {endpoint} is marked as revoked"), False
    if "Host key verification failed" in said:
        if known := host_keys.known_keys(endpoint):
            return host_keys.changed(endpoint, "it", known[0].place), False
        error = host_keys.unknown(endpoint, " ".join(said.splitlines()))
        return error, endpoint.on_unknown_key == "ask"
    if not (denied := re.search(r"Permission denied \((.*)\)|Too many authentication", said)):
        return UnreachableError(f"cannot reach {endpoint}: {said or 'ssh timed out'}"), False
    reasons = key_files.problems(endpoint, for_paramiko=False)
    unloaded = dict(re.findall(r'Load key "(.*)": (.*)', said))
    reasons += [f"cannot load {file}: {reason}" for file, reason in unloaded.items()]
    if re.search("keyboard-interactive|password", denied[1] or ""):
        problem = f"{endpoint} asks for a password or a second factor, which takes a terminal"
        if "publickey" in denied[1]:
            problem = (
                f"{endpoint} accepted none of the keys offered, and a password takes a terminal"
            )
        return RefusedError("; ".join([problem, *reasons]), _LOG_IN_FIRST), True
    has_pin = key_files.has_hardware_key(endpoint) or bool(
        endpoint.openssh and endpoint.openssh.required
    )
    locked = has_pin or any(reason.endswith("passphrase") for reason in reasons)
    return key_files.none_accepted(endpoint, reasons), locked


def _end_relay(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    errors.close()
    process.kill()
    process.wait()
