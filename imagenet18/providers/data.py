"""Gets a dataset on this computer into a form and a place in which the nodes can read it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats import pack
from imagenet18.formats.job import DATA_LINK
from imagenet18.formats.pack import Manifest
from imagenet18.formats.record import Node, RunRecord
from imagenet18.parallel import in_parallel
from imagenet18.paths import home
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.plan import Plan
from imagenet18.plan.workload import Data
from imagenet18.polling import retry
from imagenet18.providers.base import Log, User
from imagenet18.providers.survey import local_source, packing_arguments, read_manifest
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, list_data, open_store
from imagenet18.store.base import MissingError, Store
from imagenet18.store.mirror import DataFile, copy_pack, lacking, pack_files, sha256_of
from imagenet18.text import amount, plural
from imagenet18.training_tools import call_tool

_USD_PER_GB_MONTH = 0.023
_UPLINKS_MBIT = (20, 1000)
_RETRY_SECONDS = 300  # without a file arriving; by then the workers count as stalled


class _Content(NamedTuple):
    """A dataset on this computer: a pack, or for a script, any files."""

    id: str
    folder: Path
    files: list[DataFile]
    manifest: Manifest | None


def _read_content(source: Path, variants: list[str] | None) -> _Content:
    """Lists a pack's files, or for a script, hashes whatever is there."""

    def describe(name: str) -> DataFile:
        path = source.parent / name
        return DataFile(name, path.stat().st_size, sha256_of(path))

    if variants is None:
        listed = [source.name + suffix for _, _, suffix in list_data(str(source), None)]
        files = in_parallel(describe, listed, 8)
        if not files:
            raise UsageError(f"{source} holds no files")
        digest = short_hash(ascii({file.name: file.sha256 for file in files}))
        return _Content(digest, source.parent, files, None)
    manifest = Manifest.decode(open_store(str(source)).read(pack.FILE), source)
    if not manifest:
        raise UsageError(f"{source} is no longer a whole pack")
    first, later = manifest.transfer_order(variants)
    return _Content(manifest.id, source, pack_files(manifest, first + later), manifest)


def stage(
    plan: Plan,
    user: User,
    root: str,
    make_root: Callable[[], None] = lambda: None,
    profile: str | None = None,
) -> str | None:
    """Packs or uploads local data under `root`. Returns the new `--data`, or None if it stays."""
    data = plan.workload.data
    if not (data and (source := local_source(plan.fleet, data))):
        return None
    manifest, recipe = read_manifest(source) if data.variants else None, dict[str, Any]()
    if data.variants and not manifest:
        found = data.survey
        if not (found and found.fingerprint):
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
        name, size = content.id, sum(file.size for file in content.files)

    destination = f"{root}/{name}"
    store, sent = open_store(destination, profile), dict[str, int]()
    with ignoring(MissingError):  # the bucket may be yet to be made
        sent = {file.name: file.size for file in store.walk()}
    last = pack.FILE if data.variants else ".complete"
    if last not in sent:
        user.log(_describe_upload(max(0, size - sum(sent.values())), size, destination))
        if is_url(root):
            user.confirm("Upload it? No machine is rented yet.")
        make_root()
        if recipe:
            call_tool("prepare", destination=destination, profile=profile, warned=True, **recipe)
        else:
            _send(content.folder, store, user.log, content.files)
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
        self._data, self._run_id, self._log = data, run_id, log
        self._unfinished: list[Iterator[None]] = []

    def send_first(
        self, nodes: list[Node], one_per_disk: list[Node], connect: Callable[[Node], Connection]
    ) -> None:
        """Sends what the workers need in order to start."""
        content, variants = self._content, self._data.variants or []

        def link(node: Node) -> None:
            argv = ["sh", "-c", 'mkdir -p "$0" && ln -sfn "$0" "$1"', self._cache, DATA_LINK]
            result = connect(node).run(argv, node.folder)
            if result.status:
                raise Error(f"cannot make a place for the data on {node.host}: {result.message}")

        def send(node: Node) -> None:
            folder = self._data.path if content.manifest else DATA_LINK
            store = connect(node).files(f"{node.folder}/{folder}")
            copy_files = partial(_send, content.folder, store, self._log)
            if not content.manifest:
                copy_files(content.files)
                return
            steps = copy_pack(content.manifest, store, variants, self._run_id, copy_files)
            next(steps)
            self._unfinished.append(steps)

        in_parallel(link, nodes)
        in_parallel(send, one_per_disk)

    def finish(self) -> None:
        """Sends the later phases' data."""
        in_parallel(list, self._unfinished)

    def send_the_rest(self) -> None:
        """Sends the later phases' data beside the training."""
        goes_on = "The run goes on, and will end when it needs the data that is not sent yet"
        try:
            self.finish()
        except (Error, OSError) as error:
            problem = error.problem if isinstance(error, Error) else error
            fix = "`stop` it and `resume` it, which sends the rest"
            raise Error(f"the upload of the data broke: {problem}\n{goes_on}", fix) from error
        except KeyboardInterrupt:
            self._log(f"{goes_on}; `resume` then sends it.")
            raise


def _send(folder: Path, store: Store, log: Log, files: list[DataFile]) -> None:
    """Sends the files that the store lacks, and outlasts a broken connection."""

    patience = _RETRY_SECONDS if store.is_disk else 0  # S3's client has its own retries

    def send(file: DataFile) -> None:
        if sha256_of(folder / file.name) != file.sha256:
            raise Error(f"{folder / file.name} does not match its checksum", pack.REPAIR)
        retry(lambda: store.put(folder / file.name, file.name), patience)

    missing = retry(lambda: lacking(store, files), patience)
    if missing:
        log(f"Sending {plural(len(missing), 'file')}, {amount(sum(f.size for f in missing))}")
        in_parallel(send, missing, width=4)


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
