"""Ends a run in good order."""

import os
import signal
from contextlib import suppress

from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.job import FINAL_STATES, STOP_REQUEST
from imagenet18.remote.node import UnreachableError, in_parallel
from imagenet18.runs.follow import observations
from imagenet18.runs.observe import Observation
from imagenet18.runs.run import Run


def stop(run: Run) -> Observation:
    """Returns once every worker is gone. One agent's hearing of it is enough."""
    interrupted = asked = False
    for seen in observations(run):
        if set(seen.node_states) - set(FINAL_STATES) == {"unreachable"}:
            raise Error(f"some of {run.name}'s nodes do not answer", "try again when they do")
        if seen.state == "running" and not asked:
            asked = any(in_parallel(lambda rank: _ask(run, rank), range(run.record.machines)))
        elif not interrupted and not asked and (launcher := locks.holder(run.launch_lock)):
            interrupted = True
            with suppress(ProcessLookupError):
                os.kill(launcher, signal.SIGTERM)  # it rolls back
    return seen


def _ask(run: Run, rank: int) -> bool:
    try:
        run.results(rank).write(STOP_REQUEST, b"")
    except UnreachableError:
        return False
    return True
