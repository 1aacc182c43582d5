"""Puts a run's newest state where its next attempt will look for it: in S3, or on the nodes."""

from collections.abc import Iterable

from imagenet18.formats import events
from imagenet18.formats.job import RESUME_FILES, SPARE_FOLDER, log_name
from imagenet18.formats.record import Machine, Record
from imagenet18.parallel import in_parallel
from imagenet18.runs.fetch import fetch, fetch_from_nodes
from imagenet18.runs.run import Run
from imagenet18.store.base import Store

_HISTORY = (events.FILE, events.TEXT_FILE)
_CHECKPOINTS = ("best.pt", *RESUME_FILES)


def bring_s3_up_to_date(run: Run) -> None:
    """What the nodes could not put in S3, this computer may. The next fleet looks only there."""
    if run.record.unsaved:
        fetch(run)
    if run.ahead_mark.exists() and (vault := run.vault):
        if not run.is_superseded():
            _send(run, vault, (log_name(0), *_HISTORY, *_CHECKPOINTS))
        run.ahead_mark.unlink()


def carry_over(run: Run, before: Record) -> None:
    """Gives new nodes the logs and checkpoints of those `before`, by way of this computer."""

    def stayed(machine: Machine) -> bool:
        same = machine in before.nodes
        return same and log_name(machine.rank) in run.node_results(machine).sizes()

    def seed(machine: Machine) -> None:
        node = run.node(machine)
        _send(run, node.files(machine.results), [log_name(machine.rank)])
        if machine.rank == 0:
            _send(run, node.files(machine.results), (*_HISTORY, *_CHECKPOINTS))
        if machine.rank == 1:  # a spare from some earlier attempt must never pass for the newest
            spare = f"{machine.results}/{SPARE_FOLDER}"
            node.run(["rm", "-rf", "--", spare])
            _send(run, node.files(spare), _HISTORY)

    nodes = run.record.nodes
    newcomers = [m for m, old in zip(nodes, in_parallel(stayed, nodes), strict=True) if not old]
    if newcomers and not before.fetched:
        fetch_from_nodes(run, before.nodes)
    in_parallel(seed, newcomers)
    first = run.node_results(nodes[0])
    if not first.sizes().keys() & set(RESUME_FILES):  # deleted, or set aside as damaged
        _send(run, first, RESUME_FILES)


def _send(run: Run, store: Store, names: Iterable[str]) -> None:
    for name in names:
        if (run.folder / name).exists():
            with (run.folder / name).open("rb") as file:
                store.upload(file, name)
