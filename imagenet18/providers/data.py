"""Gets a dataset on this computer into a form and a place in which the nodes can read it."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats import pack
from imagenet18.formats.job import DATA_LINK
from imagenet18.formats.pack import Manifest
from imagenet18.formats.record import Node, RunRecord
from imagenet18.parallel import in_parallel
from imagenet18.paths import home
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.plan import Plan
from imagenet18.plan.workload import Data
from imagenet18.polling import poll
from imagenet18.providers.base import Log, User
from imagenet18.providers.survey import local_source, packing_arguments, read_manifest, survey
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, list_data, open_store
from imagenet18.store.base import MissingError, Store
from imagenet18.text import amount, plural
from imagenet18.training_tools import call_tool

_USD_PER_GB_MONTH = 0.023
_UPLINKS_MBIT = (20, 1000)
_RETRY_SECONDS = 100  # a worker waits a little longer for a shard that is on its way


class _File(NamedTuple):
    path: Path
    size: int
    sha256: str


class _Content(NamedTuple):
    """A dataset's files by name: those needed before the workers start, and the rest."""

    id: str
    first: dict[str, _File]
    later: dict[str, _File]
    manifest: Manifest | None


def _read_content(source: Path, variants: list[str] | None) -> _Content:
    """Lists a pack's files, or for a script, hashes whatever is there."""
    if variants is None:
        listed = list(list_data(str(source), None))
        paths = {source.name + suffix: Path(folder, file.name) for folder, file, suffix in listed}
        described = in_parallel(lambda p: _File(p, p.stat().st_size, _sha256(p)), paths.values(), 8)
        files = dict(zip(paths, described, strict=True))
        if not files:
            raise UsageError(f"{source} holds no files")
        return _Content(short_hash(ascii({n: f.sha256 for n, f in files.items()})), files, {}, None)
    if not (manifest := Manifest.decode(open_store(str(source)).read(pack.FILE), source)):
        raise UsageError(f"{source} is no longer a whole pack")
    first, later = (
        {n: _File(source / n, manifest.size([n]), manifest.files[n]["sha256"]) for n in names}
        for names in manifest.transfer_order(variants)
    )
    return _Content(manifest.id, first, later, manifest)


def stage(
    plan: Plan,
    user: User,
    root: str,
    make_root: Callable[[], None] = lambda: None,
    profile: str | None = None,
) -> str | None:
    """Packs or uploads local data under `root`. Returns the new `--data`, or None if it stays."""
    if not ((data := plan.workload.data) and (source := local_source(plan.fleet, data))):
        return None
    manifest, recipe = read_manifest(source) if data.variants else None, dict[str, Any]()
    if data.variants and not manifest:
        if not ((found := survey(plan.options, plan.fleet, data)) and found.fingerprint):
            return None  # it is read in place
        recipe = packing_arguments(plan.options, source, data)
        name, size = short_hash(found.fingerprint), found.bytes
        user.log(f"{source}: {found.kind}, about {found.images:,} images")
        for warning in found.warnings:
            user.log(f"Warning: {warning}")
    elif not is_url(root):
        return None  # it is sent straight to the nodes
    else:
        every_size = [f"-sz/{side}" for side in manifest.resolutions] if manifest else None
        content = _read_content(source, every_size)
        files = content.first | content.later
        name, size = content.id, sum(file.size for file in files.values())

    destination = f"{root}/{name}"
    store, sent = open_store(destination, profile), dict[str, int]()
    with ignoring(MissingError):  # the bucket may be yet to be made
        sent = {file.name: file.size for file in store.walk()}
    if (last := pack.FILE if data.variants else ".complete") not in sent:
        user.log(_describe_upload(max(0, size - sum(sent.values())), size, destination))
        if is_url(root):
            user.confirm("Upload it? No machine is rented yet.")
        make_root()
        if recipe:
            call_tool("prepare", destination=destination, profile=profile, warned=True, **recipe)
        else:
            _send(files, store, user.log)
            store.write(last, manifest.encode() if manifest else b"")
    return destination if data.variants else f"{destination}/{source.name}"


def packs_folder() -> Path:
    return home() / "packs"


def with_moved_pack(record: RunRecord) -> RunRecord:
    """Finds a pack that we made again, after the state folder has moved."""
    moved = packs_folder() / Path(record.options.get("data") or "-").name
    options = record.options | {"data": str(moved)}
    return replace(record, options=options) if moved.exists() else record


class DataUploader:
    """Sends data from this computer to the hosts' caches, which are named by their content."""

    def __init__(self, source: Path, data: Data, cache: str, run_id: str, log: Log) -> None:
        self._content = _read_content(source, data.variants)
        self._cache = f"{cache}/{self._content.id}"
        self._folder = data.path if self._content.manifest else DATA_LINK
        self._marker = f"{pack.ARRIVING}{run_id}"
        self._stores: list[Store] = []
        self._log = log

    def send_first(
        self, nodes: list[Node], one_per_disk: list[Node], connect: Callable[[Node], Connection]
    ) -> None:
        def send(store: Store) -> None:
            if manifest := self._content.manifest:
                store.write(self._marker, b"")
                store.write(pack.FILE, manifest.encode())
            _send(self._content.first, store, self._log)

        link = ["sh", "-c", 'mkdir -p "$0" && ln -sfn "$0" "$1"', self._cache, DATA_LINK]
        in_parallel(lambda node: connect(node).run(link, node.folder), nodes)
        self._stores = [connect(n).files(f"{n.folder}/{self._folder}") for n in one_per_disk]
        in_parallel(send, self._stores)

    def finish(self) -> None:
        """Sends the later phases' data, for a job that has not started."""
        in_parallel(self._send_later, self._stores)

    def send_the_rest(self) -> None:
        """Sends the later phases' data beside the training, which no failure here may end."""

        def send(store: Store) -> None:
            for spent in poll(10 * _RETRY_SECONDS):
                with ignoring(*([UnreachableError] if spent < _RETRY_SECONDS else [])):
                    self._send_later(store)
                    return

        lacking = "The run goes on, and will end when it needs the data that is not sent yet"
        try:
            in_parallel(send, self._stores)
        except (Error, OSError) as error:
            self._log(f"Warning: {error}\n{lacking}; a restart or `resume` sends it.")
        except KeyboardInterrupt:
            self._log(f"{lacking}; `resume` then sends it.")
            raise

    def _send_later(self, store: Store) -> None:
        _send(self._content.later, store, self._log)
        store.remove([self._marker])


def _send(files: dict[str, _File], store: Store, log: Log) -> None:
    """Sends the files that the store lacks. Writes are atomic, so the right size proves a file."""

    def send(name: str) -> None:
        if _sha256(files[name].path) != files[name].sha256:
            raise Error(f"{files[name].path} does not match its checksum", pack.REPAIR)
        store.put(files[name].path, name)

    present = {file.name: file.size for file in store.walk()}
    if missing := [name for name, file in files.items() if present.get(name) != file.size]:
        log(
            f"Sending {plural(len(missing), 'file')}, {amount(sum(files[n].size for n in missing))}"
        )
        in_parallel(send, missing, width=4)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe_upload(missing: int, size: int, destination: str) -> str:
    if not is_url(destination):
        return f"Packing about {amount(size)} into {destination}, once"
    times = " and ".join(
        f"{missing * 8 / 1e6 / mbit / 60:,.0f} min at {mbit} Mbit/s" for mbit in _UPLINKS_MBIT
    )
    return (
        f"About {amount(missing)} must go to {destination}: {times}.\n"
        f"S3 will charge about ${size / 1e9 * _USD_PER_GB_MONTH:,.2f} a month to keep it."
    )
