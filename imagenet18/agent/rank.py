"""Runs one rank of a user's script, and does for it what the trainer does for itself.

It holds the rank's lock, passes SIGTERM on, and leaves the outcome for the agent. torch's launcher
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

from imagenet18.agent.redaction import NAMES_VARIABLE, redact
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import LAUNCHER_PID_VARIABLE, SECONDARY_ERROR, WORKERS_FOLDER_VARIABLE
from imagenet18.formats.states import Failure, NodeStatus, State
from imagenet18.pdeathsig import die_if_gone, die_with_parent
from imagenet18.text import describe_exit

_TAIL_BYTES, _TAIL_LINES = 1 << 16, 6


def install(folder: Path) -> dict[str, str]:
    """Writes the program for PYTHON_EXEC, and returns that variable for the script's folder."""
    code = f"import sys; sys.path[0] = '..'; from {__name__} import main; main()"
    program = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n'
    atomic_write(folder / "python", os.fsencode(program), mode=0o777)
    return {"PYTHON_EXEC": f"../{folder}/python"}


def main() -> None:
    rank, folder = int(os.environ["RANK"]), Path(os.environ.pop(WORKERS_FOLDER_VARIABLE))
    del os.environ["PYTHON_EXEC"]
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
    die_with_parent(signal.SIGHUP)
    locks.hold(folder / f"{rank}.lock")
    die_if_gone(int(os.environ.pop(LAUNCHER_PID_VARIABLE)))

    script = subprocess.Popen(
        [sys.executable, *sys.argv[1:]],
        stderr=subprocess.PIPE,
        preexec_fn=die_with_parent if sys.platform == "linux" else None,
    )

    def forward(*_: object) -> None:
        stop.set()
        script.terminate()

    signal.signal(signal.SIGTERM, forward)
    if stop.is_set():
        forward()
    tail = bytearray()
    (reader := threading.Thread(target=_tee, args=(script.stderr, tail), daemon=True)).start()
    status, ended, stopped = script.wait(), time.time(), stop.is_set()
    os.killpg(0, signal.SIGTERM)  # whatever it left running
    reader.join(1)
    outcome = NodeStatus(State.STOPPED if stopped else State.SUCCEEDED, ended)
    if status and not stopped:
        outcome = NodeStatus(State.FAILED, ended, _failure(rank, status, ended, bytes(tail)))
    atomic_write(folder / f"{rank}.json", outcome.encode())
    # The agent acts on the outcome. Any other status would have the launcher print a traceback of
    # its own, and after a stop, kill the ranks that are still saving.
    os._exit(0)


def _tee(source: IO[bytes], tail: bytearray) -> None:
    while chunk := os.read(source.fileno(), _TAIL_BYTES):
        tail[:] = (tail + chunk)[-_TAIL_BYTES:]
        with suppress(OSError):
            os.write(2, chunk)


def _failure(rank: int, status: int, ended: float, stderr: bytes) -> Failure:
    secrets = [os.environ[name] for name in os.environ.get(NAMES_VARIABLE, "").split()]
    lines = redact(stderr, secrets).decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]
    last = "\n".join(line[-500:] for line in lines) if status != -signal.SIGKILL else ""
    message = f"the script {describe_exit(status)}\n{last}".strip()
    return Failure(message, ended, rank, secondary=bool(SECONDARY_ERROR.search(last)))
