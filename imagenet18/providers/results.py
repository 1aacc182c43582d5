"""Copies a run's results from its nodes to this computer, and back to the next attempt's nodes."""

from collections.abc import Callable, Iterable
from pathlib import Path

from imagenet18.errors import UnreachableError
from imagenet18.formats import job as names
from imagenet18.formats.record import Node, RunRecord
from imagenet18.parallel import in_parallel
from imagenet18.providers import script_results
from imagenet18.providers.base import RunContext
from imagenet18.remote.connection import Connection
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_ZIP_DIRECTORY_BYTES = 1 << 16


def download_results(
    folder: Path, stores: dict[int, Store], optional: Iterable[int], skip: str = ""
) -> None:
    """Downloads each rank's files from its store. The `optional` ranks may be unreachable."""

    def list_files(store: Store) -> dict[str, int]:
        try:
            return store.sizes()
        except UnreachableError:
            if any(stores[rank] == store for rank in stores.keys() - optional):
                raise
            return {}

    def download(rank: int) -> dict[str, int]:
        listed = listings[stores[rank]].items()
        own = {name: size for name, size in listed if names.belongs_to(name, rank) and name != skip}
        _download(folder, stores[rank], own)
        return own

    stores = {rank: store for rank, store in stores.items() if store != FolderStore(folder)}
    distinct = list(dict.fromkeys(stores.values()))
    listings = dict(zip(distinct, in_parallel(list_files, distinct), strict=True))
    fetched = dict(zip(stores, in_parallel(download, stores), strict=True))
    script_results.download(folder, stores, listings)
    prefix = f"{names.REPLICA_FOLDER}/"
    lacks_checkpoint = fetched.get(1) and "last.pt" not in fetched.get(0, {})
    if lacks_checkpoint and stores[1].read(prefix + names.HISTORY_FILES[0], limit=1):
        replica = {f.name.removeprefix(prefix): f for f in stores[1].walk() if prefix in f.name}
        wanted = {n: f.size for n, f in replica.items() if names.belongs_to(n, 0) and "/" not in n}
        _download(
            folder, stores[1], {n: s for n, s in wanted.items() if n not in fetched[0]}, prefix
        )


def _download(folder: Path, store: Store, sizes: dict[str, int], prefix: str = "") -> None:
    """Downloads files. A checkpoint often has several names, and is transferred only once."""

    def identity(store: Store, name: str, size: int) -> tuple[int, bytes]:
        # A checkpoint is a zip, which ends with the checksum of each thing in it.
        return size, store.read(name, max(0, size - _ZIP_DIRECTORY_BYTES))

    here = FolderStore(folder)
    local = here.sizes() if any(name.endswith(".pt") for name in sizes) else {}
    held = {
        name: identity(here, name, size) for name, size in local.items() if name.endswith(".pt")
    }
    for name, size in sizes.items():
        wanted = identity(store, prefix + name, size) if name.endswith(".pt") else None
        if not (same := [other for other in held if held[other] == wanted]):
            store.download(prefix + name, folder / name)
        elif name not in same:
            here.download(same[0], folder / name)
        if wanted:
            held[name] = identity(here, name, size)


def upload_files(folder: Path, store: Store, files: Iterable[str]) -> None:
    for name in files:
        if (folder / name).exists():
            store.put(folder / name, name)


class ResultSeeder:
    """Gives an attempt's nodes the logs and checkpoints of the last, by way of this computer."""

    def __init__(
        self, run: RunContext, previous: RunRecord, connect: Callable[[Node], Connection]
    ) -> None:
        self._folder, self._nodes = run.folder, run.record.nodes
        self._previous, self._connect = previous, connect
        self._is_script = not run.record.schedule

    def seed(self) -> None:
        previous, nodes = self._previous, self._nodes
        new = [node for node in in_parallel(self._if_new, nodes) if node]
        if (new or self._is_script) and not previous.fetched:
            stores = {node.rank: self._results(node) for node in previous.nodes}
            download_results(
                self._folder, stores, [rank for rank in stores if previous.is_lost(rank)]
            )
        in_parallel(self._seed_new_node, new)
        in_parallel(lambda n: script_results.seed(self._folder, n.rank, self._results(n)), nodes)
        first = self._results(nodes[0])
        if not first.sizes().keys() & set(names.RESUME_FILES):  # deleted, or set aside as damaged
            upload_files(self._folder, first, names.RESUME_FILES)

    def _if_new(self, node: Node) -> Node | None:
        same = node in self._previous.nodes
        return None if same and self._results(node).has(names.log_name(node.rank)) else node

    def _seed_new_node(self, node: Node) -> None:
        upload_files(self._folder, self._results(node), names.inherited_names(node.rank))
        if node.rank == 1:  # a replica from some earlier attempt must never pass for the newest
            replica = self._connect(node).files(f"{node.results}/{names.REPLICA_FOLDER}")
            replica.remove([name for name in replica.sizes() if names.belongs_to(name, 0)])
            upload_files(self._folder, replica, names.HISTORY_FILES)

    def _results(self, node: Node) -> Store:
        return self._connect(node).files(node.results)
