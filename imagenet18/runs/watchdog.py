"""Rolls back a launch that is killed while it waits for machines, from a process of its own.

Run as `python -m imagenet18.runs.watchdog FOLDER JOB`, once that launch has gone.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imagenet18.debug import ignoring, log, run_folder
from imagenet18.formats import locks
from imagenet18.formats.states import State
from imagenet18.formats.transitions import Ended, is_stale
from imagenet18.runs import registry
from imagenet18.runs.run import Run
from imagenet18.runs.stop import release


@contextmanager
def watching(run: Run) -> Iterator[None]:
    """Starts a shell that waits for a line, which never comes if this process is killed."""
    arguments = [sys.executable, "-m", __name__, str(run.folder), str(run.record.job)]
    shell = subprocess.Popen(
        ["sh", "-c", 'read -r _ || exec "$@"', "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        with suppress(OSError):
            shell.communicate(b"\n")


def roll_back(folder: Path, job: int) -> None:
    run_folder.set(folder)
    with registry.claiming():
        run = Run.open(folder)
        if is_stale(job, run.record) or run.record.state == State.RUNNING:
            return
        locks.hold(run.down_lock)  # so that no resume begins meanwhile
    run.apply(Ended(State.LOST, time.time(), "the launch was killed before training began"))
    release(run, log.debug)


if __name__ == "__main__":
    with ignoring(Exception):
        roll_back(Path(sys.argv[1]), int(sys.argv[2]))
