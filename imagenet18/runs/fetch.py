"""Brings a run's results home to this computer."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats import events, locks
from imagenet18.formats.files import atomic_write, known_fields
from imagenet18.formats.job import RESUME_FILES, SPARE_FOLDER, belongs_to
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.recipe.estimate import Speed
from imagenet18.runs.progress import progress_in
from imagenet18.runs.run import Run
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_ZIP_DIRECTORY_BYTES = 1 << 16


def fetch(run: Run, again: bool = False) -> None:
    """Of a live run, what there is so far. `again` also replaces files deleted here, from S3."""
    with locks.exclusive(run.folder / ".fetch.lock"):
        run.reload()
        record = run.record
        deleted = not (run.folder / "final.pt").exists() and not run.ahead_mark.exists()
        if record.fetched and not (again and run.vault and deleted):
            return
        if vault := run.vault:
            _fetch_from_vault(run, vault)
        else:
            fetch_from_nodes(run, record.nodes)
        with run.editing():
            if record.final and run.record.attempt == record.attempt:
                run.note(fetched=True, unsaved=[], speeds=_speeds(run.folder))
                if record.nodes and record.is_lost(record.nodes[0]):  # the spare may know more
                    newest = progress_in(FolderStore(run.folder)).for_the_record
                    run.note(progress=record.progress | newest)


def fetch_events(run: Run) -> None:
    """Without the checkpoints, which can be gigabytes."""
    run.reload()
    if not run.record.fetched and (raw := run.results(0).read(events.FILE)):
        atomic_write(run.folder / events.FILE, raw)


def weights_of(run: Run, last: bool = False) -> Path:
    """The best checkpoint, or the newest, on this computer."""
    fetch(run)
    for name in ("last.pt", "final.pt") if last else ("best.pt", "last.pt", "final.pt"):
        if (run.folder / name).exists():
            return run.folder / name
    raise UsageError(f"{run.name} has saved no weights; its state is {run.record.state}")


def fetch_from_nodes(run: Run, machines: list[Machine]) -> None:
    def fetch_unless_lost(machine: Machine) -> list[str]:
        try:
            return _fetch_node(run, machine)
        except UnreachableError:
            if not run.record.is_lost(machine):
                raise
            return []

    fetched = in_parallel(fetch_unless_lost, machines)
    if len(machines) > 1 and fetched[1] and RESUME_FILES[0] not in fetched[0]:
        spare = run.node(machines[1]).files(f"{machines[1].results}/{SPARE_FOLDER}")
        _download(run, spare, {n: s for n, s in spare.sizes().items() if n not in fetched[0]})


def _fetch_from_vault(run: Run, vault: Store) -> None:
    """Raises while a node that holds the only copy of something lives and cannot be reached."""

    def rescue(machine: Machine) -> int | None:
        try:
            _fetch_node(run, machine)
        except UnreachableError:
            if machine.rank not in run.provider.gone(record):
                raise
            return None  # what did reach S3 is all there is
        return machine.rank

    record = run.record
    holding = [] if record.released else [record.nodes[rank] for rank in record.unsaved]
    rescued = in_parallel(rescue, holding)
    if 0 in rescued:
        run.ahead_mark.touch()
    ranks = set(range(max(attempt.machines for attempt in record.attempts))) - set(rescued)
    try:
        stored = {name: size for name, size in vault.sizes().items() if name != RESUME_FILES[1]}
        wanted = {n: s for n, s in stored.items() if any(belongs_to(n, rank) for rank in ranks)}
        _download(run, vault, wanted)
    except UnreachableError:
        if 0 not in rescued:  # with the model here, the other nodes' logs can be done without
            raise


def _fetch_node(run: Run, machine: Machine) -> list[str]:
    store = run.node_results(machine)
    its_own = {name: size for name, size in store.sizes().items() if belongs_to(name, machine.rank)}
    return _download(run, store, its_own)


def _download(run: Run, store: Store, sizes: dict[str, int]) -> list[str]:
    """A checkpoint often has several names, and may be here already. It need come only once."""
    here = FolderStore(run.folder)
    held = {
        _mark(here, name, size): name for name, size in here.sizes().items() if name.endswith(".pt")
    }
    for name, size in sizes.items():
        mark = _mark(store, name, size) if name.endswith(".pt") else None
        if mark not in held:
            store.download(name, run.folder / name)
        elif held[mark] != name:
            here.download(held[mark], run.folder / name)
        if mark:
            held = {other: its for other, its in held.items() if its != name}
            held[_mark(here, name, size)] = name
    return list(sizes)


def _mark(store: Store, name: str, size: int) -> tuple[int, bytes]:
    """A checkpoint is a zip, which ends with the checksum of each thing in it."""
    return size, store.read(name, max(0, size - _ZIP_DIRECTORY_BYTES))


def _speeds(folder: Path) -> list[dict[str, Any]]:
    """The last word on each shape, which is past its slow first steps if any is."""
    found = {}
    for event in events.read_events(folder, skip_steps=True):
        if event["kind"] in ("epoch", "speed") and event.get("images_per_second"):
            speed = Speed(**known_fields(Speed, event))
            found[speed.size, speed.batch, speed.world] = asdict(speed)
    return list(found.values())
