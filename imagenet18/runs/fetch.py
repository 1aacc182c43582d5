"""Moves a run's results: home to this computer, and on to the nodes that resume it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats import events, locks
from imagenet18.formats.files import known_fields, write_whole
from imagenet18.formats.job import RESUME_FILES, SPARE_FOLDER, belongs_to, log_name
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.recipe.estimate import Speed
from imagenet18.runs.run import Run
from imagenet18.store.base import Store


def fetch(run: Run, again: bool = False) -> None:
    """Of a live run, what there is so far. `again` also replaces files deleted here, from S3."""
    with locks.exclusive(run.folder / ".fetch.lock"):
        run.reload()
        record = run.record
        if record.fetched and not (again and run.vault and not (run.folder / "final.pt").exists()):
            return
        if vault := run.vault:
            _fetch_from_vault(run, vault)
        else:
            _fetch_from_nodes(run, record.nodes)
        with run.editing():
            if record.final and run.record.attempt == record.attempt:
                run.note(fetched=True, unsaved=False, speeds=_speeds(run.folder))


def fetch_events(run: Run) -> None:
    """Without the checkpoints, which can be gigabytes."""
    run.reload()
    if not run.record.fetched and (raw := run.results(0).read(events.FILE)):
        write_whole(run.folder / events.FILE, raw)


def weights_of(run: Run, last: bool = False) -> Path:
    """The best checkpoint, or the newest, on this computer."""
    fetch(run)
    for name in ("last.pt", "final.pt") if last else ("best.pt", "last.pt", "final.pt"):
        if (run.folder / name).exists():
            return run.folder / name
    raise UsageError(f"{run.name} has saved no weights; its state is {run.record.state}")


def carry_over(run: Run, former: list[Machine]) -> None:
    """Gives new nodes the logs and checkpoints of the `former` ones, by way of this computer."""

    def stayed(machine: Machine) -> bool:
        same = machine in former
        return same and log_name(machine.rank) in run.node_results(machine).sizes()

    def seed(machine: Machine) -> None:
        for name in (log_name(machine.rank), events.FILE, events.TEXT_FILE, *RESUME_FILES):
            if belongs_to(name, machine.rank) and (run.folder / name).exists():
                with (run.folder / name).open("rb") as file:
                    run.node_results(machine).upload(file, name)

    nodes = run.record.nodes
    newcomers = [m for m, old in zip(nodes, in_parallel(stayed, nodes), strict=True) if not old]
    in_parallel(seed, newcomers)


def _fetch_from_vault(run: Run, vault: Store) -> None:
    record = run.record
    ranks = range(max(attempt.machines for attempt in record.attempts))
    if record.unsaved and not record.released:
        try:
            _fetch_from_nodes(run, record.nodes)
        except UnreachableError:
            pass  # the nodes are gone, and what did reach S3 is all there is
        else:
            return
    wanted = [name for name in vault.sizes() if any(belongs_to(name, rank) for rank in ranks)]
    _download(run, vault, [name for name in wanted if name != RESUME_FILES[1]])


def _fetch_from_nodes(run: Run, machines: list[Machine]) -> None:
    def fetch_node(machine: Machine) -> list[str]:
        try:
            store = run.node_results(machine)
            return _download(run, store, [n for n in store.sizes() if belongs_to(n, machine.rank)])
        except UnreachableError:
            if not run.record.is_lost(machine):
                raise
            return []

    fetched = in_parallel(fetch_node, machines)
    if len(machines) > 1 and fetched[1] and RESUME_FILES[0] not in fetched[0]:
        spare = run.node(machines[1]).files(f"{machines[1].results}/{SPARE_FOLDER}")
        _download(run, spare, [name for name in spare.sizes() if name not in fetched[0]])


def _download(run: Run, store: Store, names: list[str]) -> list[str]:
    for name in names:
        store.download(name, run.folder / name)
    return names


def _speeds(folder: Path) -> list[dict[str, Any]]:
    """The last word on each shape, which is past its slow first steps if any is."""
    found = {}
    for event in events.read_events(folder, skip_steps=True):
        if event["kind"] in ("epoch", "speed") and event.get("images_per_second"):
            speed = Speed(**known_fields(Speed, event))
            found[speed.size, speed.batch, speed.world] = asdict(speed)
    return list(found.values())
