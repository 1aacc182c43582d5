"""Gets a dataset on this computer to where remote nodes can read it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from imagenet18.errors import Error, UsageError
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import Finding, short_hash
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Provider, Tell
from imagenet18.runs.run import Run
from imagenet18.runs.tools import call_local_tool
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.units import amount

_S3_USD_PER_GB_MONTH = 0.023
_UPLINKS_MBIT = (20, 1000)


def local_source(plan: Plan) -> Path | None:
    source = plan.fleet.data_source
    return Path(source) if source and not source.startswith("s3://") else None


def check_sources(plan: Plan) -> list[Finding]:
    """What this computer is to send."""
    findings = []
    wheels = plan.options.wheelhouse or ""
    if wheels.startswith("/") and not any(Path(wheels).glob("*.whl")):
        findings.append(Finding("wheelhouse", "failure", f"{wheels} holds no .whl files"))
    if (source := local_source(plan)) and not source.exists():
        fix = "give a folder here, or node:PATH for data that is already on the nodes"
        findings.append(Finding("data", "failure", f"there is no {source} on this computer", fix))
    return findings


def stage(provider: Provider, plan: Plan, tell: Tell, confirm: Callable[[str], None]) -> str | None:
    """Packs and uploads what is missing. Returns the new `--data`, or None if it stays."""
    if not (source := local_source(plan)):
        return None
    root = provider.data_store()
    to_s3 = root.startswith("s3://")
    manifest = _manifest(FolderStore(source), source) if source.is_dir() else None
    if manifest and not to_s3:
        return None

    if manifest:
        destination = f"{root}/{manifest.id}"
        size = manifest.size(manifest.files)
    else:
        recipe: dict[str, Any] = {
            "source": str(source),
            "resolutions": pack.resolutions_for(plan.schedule.variants),
            "max_side": plan.options.max_side,
        }
        found = call_local_tool("forecast", **recipe)
        destination = f"{root}/{short_hash(found['fingerprint'])}"
        size = found["bytes"]
        tell(f"{source}: {found['kind']}, about {found['images']:,} images")
    store = provider.open_store(destination)
    if _manifest(store, destination):
        return destination

    sent = _present(store)
    tell(_forecast(max(0, size - sum(sent.values())), size, destination, to_s3))
    if to_s3:
        confirm("Upload it? No machine is rented yet.")
    provider.make_storage()
    if manifest:
        _send(source, manifest, list(manifest.files), store, sent, tell)
        store.write(pack.FILE, manifest.encode())
    else:
        call_local_tool("prepare", destination=destination, profile=plan.options.profile, **recipe)
    return destination


class Shipment:
    """A pack on its way from this computer to the caches of the user's own hosts."""

    def __init__(self, run: Run, plan: Plan, source: Path, machines: list[Machine]) -> None:
        """`machines` has one machine for each file system."""
        if not (manifest := _manifest(FolderStore(source), source)):
            raise UsageError(f"{source} is no longer a whole pack")
        self._run = run
        self._source = source
        self._manifest = manifest
        self._machines = machines
        self._folder = plan.fleet.data
        self._first, self._later = manifest.delivery_order(plan.schedule.variants)
        self._marker = f"{pack.ARRIVING}{run.record.id}"

    def send_first_phase(self, tell: Tell) -> None:
        def send(machine: Machine) -> None:
            store = self._store(machine)
            if store.read(pack.FILE) not in (b"", self._manifest.encode()):
                self._remove(machine, self._folder)  # what this path held before
            store.write(self._marker, b"")
            store.write(pack.FILE, self._manifest.encode())
            _send(self._source, self._manifest, self._first, store, store.sizes(), tell)

        in_parallel(send, self._machines)

    def send_the_rest(self, tell: Tell) -> None:
        def send(machine: Machine) -> None:
            store = self._store(machine)
            _send(self._source, self._manifest, self._later, store, store.sizes(), tell)
            self._remove(machine, f"{self._folder}/{self._marker}")

        in_parallel(send, self._machines)

    def _store(self, machine: Machine) -> Store:
        return self._run.node(machine).files(f"{machine.folder}/{self._folder}")

    def _remove(self, machine: Machine, path: str) -> None:
        self._run.node(machine).run(["rm", "-rf", "--", path], cwd=machine.folder, timeout=600)


def _send(
    source: Path,
    manifest: Manifest,
    names: list[str],
    store: Store,
    sent: dict[str, int],
    tell: Tell,
) -> None:
    """Files arrive whole or not at all, so one of the right size need not be sent again."""
    missing = [name for name in names if sent.get(name) != manifest.size([name])]
    if missing:
        tell(f"Sending {len(missing)} files, {amount(manifest.size(missing))}")
    for done, name in enumerate(missing, 1):
        with (source / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest.files[name]["sha256"]:
                raise Error(
                    f"{source / name} does not match its checksum", "prepare the pack again"
                )
            file.seek(0)
            store.upload(file, name)
        if done % 20 == 0:
            tell(f"Sent {done} of {len(missing)} files")


def _manifest(store: Store, origin: object) -> Manifest | None:
    return Manifest.decode(store.read(pack.FILE), origin)


def _present(store: Store) -> dict[str, int]:
    try:
        return store.sizes()
    except Error:
        return {}  # the bucket is yet to be made


def _forecast(missing: int, size: int, destination: str, to_s3: bool) -> str:
    if not to_s3:
        return f"Packing about {amount(size)} into {destination}, once"
    times = " and ".join(
        f"{missing * 8 / 1e6 / mbit / 60:,.0f} min at {mbit} Mbit/s" for mbit in _UPLINKS_MBIT
    )
    return (
        f"About {amount(missing)} must go to {destination}: {times}.\n"
        f"S3 will charge about ${size / 1e9 * _S3_USD_PER_GB_MONTH:,.2f} a month to keep it. "
        "--max-side makes it smaller."
    )
