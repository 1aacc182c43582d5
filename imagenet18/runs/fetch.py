"""Brings a run's results to this computer, and reads how far it has got."""

from pathlib import Path
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats import events, locks
from imagenet18.formats.event_types import decode_events, is_step, read_events
from imagenet18.formats.files import atomic_write, known_fields
from imagenet18.formats.job import BEST_FIRST, inherited_names
from imagenet18.formats.outputs import plain
from imagenet18.formats.record import Speed
from imagenet18.formats.transitions import Fetched
from imagenet18.runs.run import Run
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.store.lines import lines_backwards
from imagenet18.store.results import Shortfall, fetch_results, send_named, send_outputs
from imagenet18.text import amount, command, plural, warn

Progress = dict[str, dict[str, Any]]  # the last `step` event and the last `epoch` event
_TIMED = ("epoch", "unvalidated", "speed")


def fetch(run: Run, again: bool = False, everything: bool = False) -> None:
    """Fetches what there is so far, unless it has all been fetched.

    `again` restores from the run's store what was deleted here. `everything` is as `fetch --all`.
    """
    with locks.exclusive(run.folder / ".fetch.lock"):
        run.reload()
        restores = again and run.handle.output and not _rescued_mark(run).exists()
        is_done = run.record.fetched and not run.record.missed
        if is_done and not (restores or everything):
            return
        left = _mirror_home(run, everything)
    for rank, error in left.missed.items():
        warn(f"Warning: node {rank} was missed, so the next fetch tries again: {error.problem}")
    if left.absent and run.record.final:  # a live script may just have deleted them
        warn(f"Warning: {describe_absent(left)}")
    if left.waiting:
        place = run.handle.output or "its nodes"
        warn(f"{describe_waiting(left)} wait on {place}: `{command('fetch --all', run.name)}`")


def fetch_before_removal(run: Run) -> Shortfall:
    """Looks at every node's files, whatever the record says, and fetches any not here."""
    with locks.exclusive(run.folder / ".fetch.lock"):
        return _mirror_home(run, everything=False)


def describe_waiting(left: Shortfall) -> str:
    _, largest = max(left.waiting, key=left.waiting.__getitem__)
    count, size = plural(len(left.waiting), "file"), amount(sum(left.waiting.values()))
    return f"{count} of the script's working folder ({size}, the largest {plain(largest)})"


def describe_absent(left: Shortfall) -> str:
    node, path = min(left.absent)
    count = plural(len(left.absent), "listed file")
    return f"{count} cannot be found, such as node {node}'s {plain(path)}"


def _mirror_home(run: Run, everything: bool) -> Shortfall:
    record, durable = run.record, run.artifact_store
    ranks = range(max(len(record.nodes), *(attempt.machines for attempt in record.attempts)))
    stores = {rank: run.provider.results(run, rank) for rank in ranks}
    rescued = [rank for rank in record.unsaved if stores[rank] != durable]
    optional = {rank for rank in ranks if record.is_lost(rank) and stores[rank] != durable}
    if 0 in rescued and record.schedule:  # with the model here, other nodes' logs are optional
        optional |= set(ranks) - set(rescued)
    skip = "previous.pt" if durable else ""
    left = fetch_results(run.folder, stores, optional, everything or bool(rescued), skip)
    if rescued:
        _rescued_mark(run).touch()
    if record.final:
        # If node 0 was lost, the replica's events may go further than those that were seen.
        progress = progress_in(FolderStore(run.folder))
        missed = () if rescued else tuple(left.missed)  # the store is now behind this computer
        run.apply(Fetched(_speeds(run.folder), progress, missed), job=record.job)
    return left


def upload_rescued(run: Run) -> None:
    """Stores what the nodes could not upload, since the next attempt looks only in the store."""
    if run.record.unsaved:
        fetch(run)
    if _rescued_mark(run).exists() and (store := run.artifact_store):
        if not run.is_superseded():
            send_named(run.folder, store, inherited_names(0))
            send_outputs(run.folder, store, range(run.record.machines))
        _rescued_mark(run).unlink()


def fetch_events(run: Run) -> None:
    """Fetches the events without the checkpoints, which can be gigabytes."""
    run.reload()
    if not run.record.fetched and (raw := run.results(0).read(events.FILE)):
        atomic_write(run.folder / events.FILE, raw)


def weights_of(run: Run, last: bool = False) -> Path:
    """Returns the best checkpoint, or the newest, on this computer."""
    if run.options.script:
        raise UsageError(
            f"{run.name} ran a script, whose files only it can read", "`fetch` gets them"
        )
    fetch(run)
    path = checkpoint_in(run.folder, last)
    if not path:
        raise UsageError(f"{run.name} has saved no weights; its state is {run.record.state}")
    return path


def checkpoint_in(folder: Path, last: bool) -> Path | None:
    paths = (folder / name for name in (BEST_FIRST[1:] if last else BEST_FIRST))
    return next((path for path in paths if path.exists()), None)


def read_progress(run: Run) -> Progress:
    if run.record.schedule and not (run.record.final and run.record.progress):
        with ignoring(UnreachableError):
            return run.record.progress | progress_in(run.results(0))
    return run.record.progress


def progress_in(results: Store) -> Progress:
    """Reads the events back from their end, only as far as the last validation."""
    progress: Progress = {}
    with ignoring(UnreachableError):  # what was read before the connection broke still holds
        for line in lines_backwards(results, events.FILE):
            for event in [] if "step" in progress and is_step(line) else decode_events([line]):
                if event["kind"] in ("step", "epoch", "sharpness"):
                    progress.setdefault(event["kind"], dict(event))
            if progress.keys() >= {"step", "epoch"}:
                break
    return progress


def _rescued_mark(run: Run) -> Path:
    """Returns the file that exists while this computer has newer results than the store."""
    return run.folder / f".ahead-of-s3-{run.record.attempt}"


def _speeds(folder: Path) -> list[Speed]:
    """Returns the last speed of each shape, which is past its slow first steps if any is."""
    speeds, frozen = dict[tuple[int, ...], Speed](), False
    for event in map(dict[str, Any], read_events(folder, skip_steps=True)):
        frozen = event.get("frozen", frozen)  # a phase that trains only the head is much faster
        if event.get("images_per_second") and event["kind"] in _TIMED and not frozen:
            seconds = event.get("validation_seconds")
            validation = event["val_images"] / seconds if seconds else None
            speed = Speed(**known_fields(Speed, event), val_images_per_second=validation)
            speeds[speed.size, speed.batch, speed.world] = speed
    return list(speeds.values())
