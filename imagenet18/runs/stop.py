"""The ways to end a run: `stop` in good order, `down` at once, and giving the machines back."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import locks
from imagenet18.formats.job import FINAL_STATES, stop_name
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.providers.base import Tell
from imagenet18.runs.fetch import fetch
from imagenet18.runs.follow import observations
from imagenet18.runs.handover import bring_s3_up_to_date
from imagenet18.runs.run import Run

IF_GONE = "if they are gone for good, `imagenet18 down` ends the run, and `resume --hosts` moves it"


def stop(run: Run) -> None:
    """Returns once every worker is gone. One agent's hearing of it is enough."""
    _forbid_restarts(run)
    _interrupt(run.launch_lock)
    asked = False
    for seen in observations(run):
        if not seen.final and not asked:
            asked = _ask_to_stop(run)
        if set(seen.node_states) - set(FINAL_STATES) == {"unreachable"} and not run.vault:
            raise Error(
                f"some of {run.name}'s nodes do not answer", f"try again when they do; {IF_GONE}"
            )


def finish(run: Run, tell: Tell, keep: bool = False) -> None:
    """Brings an ended run's results home, and unless `keep`, gives its machines back."""
    if keep or run.record.unsaved or not run.vault:
        fetch(run)  # while the nodes are still there
    if not keep:
        try:
            release(run, tell)
        finally:
            fetch(run)
    try:
        bring_s3_up_to_date(run)
    except UnreachableError:
        tell(f"Warning: S3 lacks {run.name}'s newest results, so resume it from this computer only")


def release(run: Run, tell: Tell) -> None:
    if not run.record.released:
        paid_until = min(time.time(), run.record.attempts[-1].paid_until or time.time())
        run.provider.release(run, tell)
        run.save(attempts=run.amend_attempt(paid_until=paid_until))


def down(run: Run, tell: Tell, purge: bool) -> None:
    _forbid_restarts(run)
    _interrupt(run.launch_lock)
    if run.folder.exists():
        run.reload()
    if run.record.state == "lost":  # or cron would rent it another fleet
        run.save(state="stopped")
    elif not run.record.final:
        ending = {"state": "stopped", "error": "it was ended by `down`", "ended": time.time()}
        run.save(state="stopped", node_states=[], attempts=run.amend_attempt(**ending))
    if vault := run.vault:
        run.note(released=False)  # look again, whatever the record says
        release(run, tell)
        if purge:
            vault.remove([name for name, _ in vault.walk()])
    else:
        _clear_own_nodes(run, tell, purge)
    if purge:
        shutil.rmtree(run.folder, ignore_errors=True)


def restarts_are_forbidden(run: Run) -> bool:
    name = stop_name(run.record.attempt)
    with suppress(UnreachableError):
        return (run.folder / name).exists() or bool(run.vault and run.vault.read(name))
    return False


def _forbid_restarts(run: Run) -> None:
    """The mark in S3 is also what the agents take as a request to stop."""
    (run.folder / stop_name(run.record.attempt)).touch()
    with suppress(Error):
        if run.vault:
            run.vault.write(stop_name(run.record.attempt), b"stop\n")


def _interrupt(lock: Path) -> None:
    """The command that is starting the run rolls back."""
    if launcher := locks.holder(lock):
        with suppress(ProcessLookupError):
            os.kill(launcher, signal.SIGTERM)
        while locks.holder(lock):
            time.sleep(0.1)


def _ask_to_stop(run: Run) -> bool:
    def ask(machine: Machine) -> bool:
        with suppress(UnreachableError):
            run.node_results(machine).write(name, b"stop\n")
            return True
        return False

    name = stop_name(run.record.attempt)
    vault = run.vault
    with suppress(UnreachableError):
        if vault:
            vault.write(name, b"stop\n")
            if len(run.read_directly) < run.record.machines:
                return True
    return any(in_parallel(ask, run.record.nodes))


def _clear_own_nodes(run: Run, tell: Tell, purge: bool) -> None:
    """The results come home before the nodes' folders go. The caches stay."""

    def on_each(action: Callable[[Machine], object]) -> None:
        def attempt(machine: Machine) -> Error | None:
            try:
                action(machine)
            except UnreachableError as error:
                return None if run.record.is_lost(machine) else error
            return None

        if unreached := list(filter(None, in_parallel(attempt, run.record.nodes))):
            raise Error(
                unreached[0].problem,
                "the run is ended; to clear that host, run `down` again when it answers",
            )

    on_each(lambda machine: run.call_agent(machine, "kill"))
    if not purge:
        fetch(run)
    on_each(lambda machine: run.node(machine).run(["rm", "-rf", "--", machine.folder], timeout=600))
    release(run, tell)
