"""Runs a node's set-up commands, and finds and ends all that its workers began.

A process may leave its group and its session, so on Linux it is known by a variable that it
inherits, or by an ancestor that has it.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from imagenet18.agent.redaction import redact
from imagenet18.errors import Error, UsageError
from imagenet18.formats import locks
from imagenet18.formats.job import Job
from imagenet18.signals import die_with_parent

_MARK_VARIABLE = "IMAGENET18_NODE"
_PR_SET_CHILD_SUBREAPER = 36


def run_step(
    job: Job,
    name: str,
    argv: list[str],
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    cwd: str | None = None,
    logged: bool = False,
) -> bytes:
    """Returns a command's output, or raises its error. A `logged` one's progress is shown."""
    done = subprocess.run(
        argv,
        cwd=cwd,
        env=env,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=None if logged else subprocess.PIPE,
        preexec_fn=die_with_parent if sys.platform == "linux" else None,
    )
    if not done.returncode:
        return done.stdout
    with suppress(ValueError, KeyError, TypeError):  # a tool of the trainer's answers in JSON
        answer = json.loads(done.stdout.strip().rpartition(b"\n")[2])
        kind = UsageError if done.returncode == UsageError.exit_status else Error
        raise kind(answer["problem"], answer["fix"])
    said = redact(done.stderr or done.stdout, job.secrets.values()).decode(errors="replace")
    last = "\n".join(said.strip().splitlines()[-10:])
    raise Error(f"{name} failed: {last or f'exit status {done.returncode}'}")


def mark() -> dict[str, str]:
    """Returns the variable for this folder's workers. A move keeps it, and a copy has another."""
    folder = Path().stat()
    return {_MARK_VARIABLE: f"{folder.st_dev}:{folder.st_ino}"}


def kill_marked() -> int:
    """Kills the processes that have the mark, with their descendants. Returns how many."""
    entry, marked = f"\0{_MARK_VARIABLE}={mark()[_MARK_VARIABLE]}\0".encode(), set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if entry in b"\0" + (folder / "environ").read_bytes():
                marked.add(int(folder.name))
    return _kill(marked | _descendants(marked))


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(but: int) -> None:
    _kill(_descendants({os.getpid()}) - {but})


def kill_holder(lock: Path) -> bool:
    """Kills the process group of a lock's holder, if that runs on this host."""
    leader = locks.holder(lock)
    if not leader or not locks.signal_holder(lock, signal.SIGKILL):
        return False
    kill_group(leader)
    return True


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _descendants(roots: set[int]) -> set[int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*") if roots else ():
        with suppress(OSError, ValueError):
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(folder.name)] = int(parent)
    found: set[int] = set()
    while roots:
        roots = {pid for pid, parent in parents.items() if parent in roots} - found
        found |= roots
    return found


def _kill(pids: set[int]) -> int:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    return len(pids)
