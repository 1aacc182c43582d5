"""Runs one rank of a user's script, and reports to the node's agent how it ended.

It holds the rank's lock, passes SIGTERM on, and ends whatever the script leaves. torch's launcher
starts it in place of Python, through PYTHON_EXEC, so the command stays the one that was printed.
"""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from imagenet18.agent import processes
from imagenet18.agent.redaction import redact_text
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import (
    LAUNCHER_PID_VARIABLE,
    NO_RESTART_VARIABLE,
    SECONDARY_ERROR,
    WORKERS_FOLDER,
    WORKERS_FOLDER_VARIABLE,
)
from imagenet18.formats.states import Failure, NodeStatus, State
from imagenet18.signals import SignalFlag, die_if_gone, die_with_parent
from imagenet18.text import describe_exit

_TAIL_BYTES, _TAIL_LINES = 1 << 16, 6
_KILL_GROUP_AT_EOF = "trap '' TERM; read -r _; kill -KILL 0"
_ORDERLY_STOPS = (0, -signal.SIGTERM, 128 + signal.SIGTERM)


def install(path: Path, root: Path) -> dict[str, str]:
    """Writes the program for PYTHON_EXEC, and returns its variables.

    `root` leads from the script's folder to the node's.
    """
    code = f"import sys; sys.path[0] = {str(root)!r}; from {__name__} import main; main()"
    program = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n'
    atomic_write(path, os.fsencode(program), mode=0o777)
    return {"PYTHON_EXEC": str(root / path), WORKERS_FOLDER_VARIABLE: str(root / WORKERS_FOLDER)}


def main() -> None:
    rank, folder = int(os.environ["RANK"]), Path(os.environ.pop(WORKERS_FOLDER_VARIABLE))
    del os.environ["PYTHON_EXEC"]
    stop = SignalFlag()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher may block it
    die_with_parent()
    processes.adopt_orphans()
    reserve = folder / f"{rank}.reserve"  # so that even a full disk has room for the outcome
    reserve.write_bytes(bytes(_TAIL_BYTES))
    locks.hold(folder / f"{rank}.lock")
    die_if_gone(int(os.environ.pop(LAUNCHER_PID_VARIABLE)))

    # However this process ends, the pipe closes, and the shell kills the whole process group.
    reaper = subprocess.Popen(["sh", "-c", _KILL_GROUP_AT_EOF], stdin=subprocess.PIPE)
    script = subprocess.Popen([sys.executable, *sys.argv[1:]], stderr=subprocess.PIPE)

    def forward(*_: object) -> None:
        stop.set()
        with suppress(ProcessLookupError):
            os.kill(script.pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, forward)
    if stop.is_set():
        forward()
    tail = bytearray()
    reader = threading.Thread(target=_tee, args=(script.stderr, tail), daemon=True)
    reader.start()
    status, ended, stopped = _wait_for(script.pid), time.time(), stop.is_set()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)  # whatever it left running
    reader.join(1)
    processes.kill_descendants(but=reaper.pid)
    outcome = NodeStatus(State.STOPPED if stopped else State.SUCCEEDED, ended)
    if status and not stopped:
        outcome = NodeStatus(State.FAILED, ended, _failure(rank, status, ended, bytes(tail)))
    elif status not in _ORDERLY_STOPS:
        note = f"after SIGTERM, rank {rank} {describe_exit(status)}, and may not have saved"
        outcome = NodeStatus(State.STOPPED, ended, note=note)
    with suppress(OSError):
        reserve.unlink()
    atomic_write(folder / f"{rank}.json", outcome.encode())
    # The agent reads the outcome file. On a non-zero status, torch's launcher would print its own
    # traceback, and kill the ranks that are still saving.
    os._exit(0)


def _wait_for(pid: int) -> int:
    """Returns a child's exit status, and meanwhile reaps the orphans that this process adopts."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def _tee(source: IO[bytes], tail: bytearray) -> None:
    while chunk := os.read(source.fileno(), _TAIL_BYTES):
        tail[:] = (tail + chunk)[-_TAIL_BYTES:]
        with suppress(OSError):
            os.write(2, chunk)


def _failure(rank: int, status: int, ended: float, stderr: bytes) -> Failure:
    lines = redact_text(stderr.decode(errors="replace")).strip().splitlines()[-_TAIL_LINES:]
    last = "\n".join(line[-500:] for line in lines) if status != -signal.SIGKILL else ""
    message = f"the script {describe_exit(status)}\n{last}".strip()
    non_retryable = str(status) == os.environ.get(NO_RESTART_VARIABLE)
    secondary = bool(SECONDARY_ERROR.search(last))
    return Failure(message, ended, rank, secondary, non_retryable)
