"""Ends a run, in good order or at once, and removes what was made for it."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import locks
from imagenet18.formats.job import stop_name
from imagenet18.formats.states import FINAL, NodeState
from imagenet18.formats.transitions import Cancelled, Released, Removed
from imagenet18.parallel import concurrently
from imagenet18.polling import poll
from imagenet18.providers.base import Log
from imagenet18.runs.fetch import (
    describe_absent,
    describe_waiting,
    fetch,
    fetch_before_removal,
    upload_rescued,
)
from imagenet18.runs.observe import observations
from imagenet18.runs.run import Run
from imagenet18.store.results import Shortfall
from imagenet18.text import command

_SHUTDOWN_SECONDS = 1200
IF_GONE = "if they are gone for good, `imagenet18 down` ends the run, and `resume --hosts` moves it"


class FilesWaitingError(Error):
    """A run is ended, but its nodes keep large files that have no other copy."""


def stop(run: Run, log: Log) -> None:
    """Asks the workers to save and stop, and returns once all are gone."""
    _interrupt_launch(run)
    _forbid_restarts(run)
    try:
        if not run.record.final:
            run.provider.cancel(run, True, log)
    except (Error, OSError) as error:
        problem = f"{run.name} could not be asked to stop, and may still be running: {error}"
        raise Error(
            problem, f"try again, or end it at once: {command('down', run.name)}"
        ) from error
    for seen in observations(run):
        if set(seen.node_states) - set(FINAL) == {NodeState.UNREACHABLE} and not run.handle.output:
            raise Error(f"some of {run.name}'s nodes do not answer", f"try again later; {IF_GONE}")


def finalize(run: Run, log: Log, keep: bool = False) -> None:
    """Gives an ended run's machines back, unless `keep`, and fetches its results."""
    if run.record.unsaved:
        with _fetching(run, "its machines hold the only copy, until their lease ends or `down`"):
            fetch(run)
    try:
        if not keep and not run.record.released:
            release(run, log)
    finally:
        # After a resume, a fetch would reload the record and hide how this attempt ended.
        resumed = run.is_superseded()
        if not resumed:
            is_up = keep or not run.record.released
            with _fetching(run, "its workers have ended" if is_up else "nothing of it is running"):
                fetch(run)
    if resumed:
        return
    try:
        upload_rescued(run)
    except UnreachableError:
        log(f"Warning: {run.handle.output} lacks the newest results, so resume from here only")


def release(run: Run, log: Log, wait: bool = True) -> bool:
    if released := run.provider.release(run, log, wait):
        run.apply(Released())
    return released


def down(run: Run, log: Log, purge: bool = False, discard: bool = False) -> None:
    """Ends a run at once, and removes what was made for it. `purge` deletes its results too.

    A node's folder goes only once its files are here, but for the large ones if `discard`.
    """
    with _ending(run, log):
        left = Shortfall({}, {}, [])
        if not (purge or run.handle.output or run.record.removed):
            with _fetching(run, "its processes are ended, and its nodes' folders are kept"):
                left = fetch_before_removal(run)
                if left.absent:
                    raise Error(describe_absent(left))
        kept = {*left.missed, *(node for node, _ in left.waiting if not discard)}
        run.provider.remove(run, but=kept)
        if not kept:
            run.apply(Removed())
    for rank, error in left.missed.items():
        log(f"Warning: node {rank} keeps its folder until a `down` can fetch it: {error.problem}")
    if left.waiting and not discard:
        fix = f"`{command('fetch --all', run.name)}` brings them here, and --yes deletes them"
        raise FilesWaitingError(f"{describe_waiting(left)} are only on its nodes", fix)
    if left.waiting:
        log(f"Deleted {describe_waiting(left)}.")
    if purge:
        store = run.artifact_store
        if store and str(run.handle.output).endswith(run.record.id):
            store.remove([file.name for file in store.walk()])
        shutil.rmtree(run.folder, ignore_errors=True)


def end(run: Run, log: Log) -> None:
    """Ends a run at once, and leaves every file."""
    with _ending(run, log):
        pass


@contextmanager
def _ending(run: Run, log: Log) -> Iterator[None]:
    """Ends the run's processes before the block, and gives its machines back after it."""

    def tell_other_computers() -> None:
        with ignoring(Exception):
            _forbid_restarts(run)
            run.publish()

    with ExitStack() as stack:
        with ignoring(Error, OSError):  # a full disk must not stop a teardown
            locks.hold(run.down_lock)
            stack.callback(locks.release, run.down_lock)
        _interrupt_launch(run)
        if run.record.unsaved and not run.record.released:  # the machines hold the only copy
            with ignoring(Error, OSError):  # the user has agreed to lose it
                fetch(run)
        run.apply(Cancelled())
        try:
            concurrently(lambda: run.provider.cancel(run, False, log), tell_other_computers)
            yield
        except UnreachableError as error:
            fix = "the run is ended, but may go on there; run `down` again when that answers"
            raise Error(error.problem, fix) from error
        release(run, log)
        _remove_leftovers(run, log)


def _remove_leftovers(run: Run, log: Log) -> None:
    if run.handle.leftovers:
        log(
            f"Nothing of {run.name} is billed any more. Waiting for its machines to shut down, to "
            "remove their groups; after Ctrl-C, the next `ls` or `launch` does that."
        )
        for _ in poll(_SHUTDOWN_SECONDS, longest_pause=15):
            if not (release(run, log, wait=False) and run.handle.leftovers):
                return
        log(f"Warning: the groups of {run.name} are still in use; a later `ls` removes them.")


def restarts_are_forbidden(run: Run) -> bool:
    name, store = stop_name(run.record.job), run.artifact_store
    with ignoring(UnreachableError):
        return (run.folder / name).exists() or bool(store and store.read(name))
    return False


def _forbid_restarts(run: Run) -> None:
    with ignoring(Error):
        if store := run.artifact_store:
            store.write(stop_name(run.record.job), b"stop\n")


def _interrupt_launch(run: Run) -> None:
    """Forbids restarts on this computer, and has a command that is starting the run roll back."""
    with ignoring(OSError):
        (run.folder / stop_name(run.record.job)).touch()
    for number in (signal.SIGTERM, signal.SIGCONT):
        locks.signal_holder(run.launch_lock, number)  # one on another host finds that file
    for _ in poll(30, longest_pause=0.5):
        if not locks.holder(run.launch_lock):
            break
    run.reload()


@contextmanager
def _fetching(run: Run, situation: str) -> Iterator[None]:
    """Adds to the error of a fetch what has become of the run."""
    try:
        yield
    except (Error, OSError) as error:
        if not run.folder.exists() or locks.holder(run.down_lock) not in (None, os.getpid()):
            raise Error(f"{run.name} was taken down by another command") from error
        problem = error.problem if isinstance(error, Error) else error
        kind = UnreachableError if isinstance(error, UnreachableError) else Error
        fix = f"try again with `{command('fetch', run.name)}`"
        raise kind(f"{run.name}'s results were not fetched: {problem}; {situation}", fix) from error
