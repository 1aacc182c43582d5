"""The interface of a provider. The defaults suit machines that cost nothing to keep."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from imagenet18.formats.job import Rental
from imagenet18.formats.record import Machine, Record
from imagenet18.paths import home
from imagenet18.plan.fleet import Finding, Fleet
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.remote.node import Node
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

if TYPE_CHECKING:
    from imagenet18.remote.endpoint import Endpoint
    from imagenet18.store.s3 import S3Store

Tell = Callable[[str], None]


class Ledger(Protocol):
    """A run, as its provider sees it."""

    folder: Path
    record: Record

    def save(self, **changes: Any) -> None: ...

    def is_superseded(self) -> bool: ...

    def stage(self, stage: str, rank: int | None = None) -> None:
        """Says what one node, or every node, is doing before its agent can."""


class Provider(ABC):
    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def describe(self, tuned_machines: int | None, device: str | None) -> Fleet:
        """The fleet as far as it is known: offline at first, better after `check` and `acquire`."""

    def check(self, plan: Plan) -> list[Finding]:
        """Looks for whatever would make the launch fail. Changes nothing."""
        return []

    def quote(self) -> None:
        """Replaces the table's prices with today's, if they can be had."""
        return

    def requests(self, plan: Plan) -> list[dict[str, Any]]:
        """The calls that `acquire` will make to a cloud, with no secret in them."""
        return []

    def data_store(self) -> str:
        """Where a dataset from this computer is packed, for the nodes to get it from."""
        return str(home() / "packs")

    def open_store(self, place: str) -> Store:
        return FolderStore(Path(place))

    def claim(self, plan: Plan, record: Record) -> dict[str, Any]:
        """The record's `cloud` for a new attempt. Raises if another computer got there first."""
        return {}

    def make_storage(self) -> None:
        """Makes the place for data and results, if it is not there yet."""
        home().mkdir(parents=True, exist_ok=True)

    @abstractmethod
    def acquire(self, plan: Plan, run: Ledger, tell: Tell) -> list[Machine]:
        """The run's machines, ready to be reached, in the order of their ranks."""

    @abstractmethod
    def connect(self, run: Ledger, machine: Machine) -> Node: ...

    def setup_commands(self, plan: Plan, machine: Machine) -> list[list[str]]:
        """To run in the node's folder, once the code is there."""
        return []

    def endpoint(self, run: Ledger, machine: Machine) -> "Endpoint | None":
        """How a person logs in to the node, unless it is this computer."""
        return None

    def vault(self, record: Record) -> "S3Store | None":
        """Where the record and the results outlive the nodes."""
        return None

    def rental(self, record: Record) -> Rental | None:
        return None

    def gone(self, record: Record) -> dict[int, str]:
        """The ranks whose machines are known to exist no longer, each with the reason."""
        return {}

    def release(self, run: Ledger, tell: Tell) -> None:
        """Gives back the machines and all that was made for them. Safe to repeat."""
        run.save(released=True)

    def tidy(self, run: Ledger) -> None:
        """Like `release`, but only if the machines have already ended, and without waiting."""
        run.save(released=True)
