"""Brings a run's results into its folder on this computer."""

from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.formats import events
from imagenet18.formats.job import log_name, state_name, task_name
from imagenet18.formats.record import Machine
from imagenet18.remote.node import in_parallel
from imagenet18.runs.run import Run


def fetch(run: Run) -> None:
    """Of a live run, what there is so far."""
    with run.editing():
        if not run.record.fetched:
            in_parallel(lambda machine: _fetch_node(run, machine), run.record.nodes)
            run.save(fetched=run.record.final)


def weights_of(run: Run, last: bool = False) -> Path:
    """The best checkpoint, or the newest, on this computer."""
    fetch(run)
    for name in ("last.pt", "final.pt") if last else ("best.pt", "last.pt", "final.pt"):
        if (run.folder / name).exists():
            return run.folder / name
    raise UsageError(f"{run.name} has saved no weights; it is {run.record.state}")


def _fetch_node(run: Run, machine: Machine) -> None:
    rank, store = machine.rank, run.results(machine.rank)
    own = (log_name(rank), state_name(rank), task_name(rank))
    for name in store.sizes():
        trainers = name.endswith(".pt") or name in (events.FILE, events.TEXT_FILE)
        if name in own or (rank == 0 and trainers):
            store.download(name, run.folder / name)
