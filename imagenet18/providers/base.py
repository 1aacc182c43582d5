"""The interface of a provider, and the job that it is given."""

import hmac
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from imagenet18.errors import Error, UsageError
from imagenet18.formats.attempts import attempts_of_job
from imagenet18.formats.job import CompileCacheSpec, DataSpec, Job
from imagenet18.formats.record import Handle, Node, RunRecord
from imagenet18.formats.states import NodeStatus
from imagenet18.formats.transitions import Restarted, RunEvent
from imagenet18.plan.fleet import DataSize, Finding, Fleet, Spec
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan, job_of
from imagenet18.providers.survey import size_in_store
from imagenet18.store import is_url
from imagenet18.store.base import Store

if TYPE_CHECKING:
    from imagenet18.providers.capacity import CapacityReport, Demand

Log = Callable[[str], None]


class User(Protocol):
    def log(self, text: str) -> None: ...

    def show(self, plan: Plan) -> None: ...

    def confirm(self, question: str) -> None:
        """Raises unless the answer is yes, or was given beforehand."""

    def accepts(self, question: str) -> bool:
        """Returns True only for a yes that a person gives now."""


class RunContext(Protocol):
    """A run, as its provider sees it."""

    folder: Path
    record: RunRecord

    def apply(self, event: RunEvent, required: bool = False) -> None:
        """Records an event. If it is `required`, a failure to save it raises."""

    def is_superseded(self) -> bool: ...


@dataclass(frozen=True)
class Launch:
    """A plan, with all else that its job needs from this computer."""

    plan: Plan
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    token: str = ""
    previous: RunRecord | None = None  # the record as the last job left it
    kept_by: RunContext | None = None  # another run, whose machines this one is to use
    master_key: bytes = field(default=b"", repr=False)  # for a compile cache in a bucket

    @property
    def signing_key(self) -> str:
        """The key to this plan's compile cache alone, so that a reader of it can forge no other."""
        if not self.master_key:
            return ""
        return hmac.digest(self.master_key, str(self.plan.compile_store).encode(), "sha256").hex()

    def job(self, record: RunRecord) -> Job:
        """Returns the job of agents that this computer starts."""
        job, attempt = planned_job(self.plan, record.id), record.attempts[-1]
        cache = job.compile_cache and replace(job.compile_cache, secret=self.signing_key)
        return replace(
            job,
            secrets=self.secrets,
            token=self.token,
            protected=list(self.plan.workload.protected),
            max_restarts=job.max_restarts - attempt.restart,
            deadline=attempt.deadline,
            compile_cache=cache,
        )


def planned_job(plan: Plan, run_id: str) -> Job:
    """Returns the plan's job, with where its data and its compile cache come from."""
    job, fleet, data = job_of(plan, run_id), plan.fleet, plan.workload.data
    if data and data.source and fleet.data_cache:
        name, url = data.path.rpartition("/")[2], data.source if is_url(data.source) else None
        job = replace(job, data=DataSpec(url, fleet.data_cache, name, data.variants))
    if plan.compile_store:
        job = replace(job, compile_cache=CompileCacheSpec(fleet.compile_cache, plan.compile_store))
    # A remote node's GPUs are tried first, so that a broken one is named before any start.
    tries_gpus = fleet.on_gpu and not (fleet.is_this_computer or job.script)
    comes_later = (job.data and job.data.source) or (data and data.unpacked)
    check = {
        "gpus": fleet.gpus_per_machine if tries_gpus else 0,
        "has_data": not comes_later,
        "is_ours": fleet.nodes[0].python == sys.executable and not fleet.data_cache,
    }
    return replace(job, check=check)


def is_fresh(status: NodeStatus, seconds: float) -> bool:
    return status.final or abs(time.time() - status.time) < seconds


def record_restarts(run: RunContext, statuses: list[NodeStatus | None]) -> None:
    """Adds to the record the attempts that the agents have made since it last heard of them."""
    attempts = attempts_of_job(statuses, run.record.job)
    if run.record.job + len(attempts) - 1 > run.record.attempt:
        run.apply(Restarted(attempts))


class Provider(ABC):
    options_type: ClassVar[type[Options]] = Options
    poll_seconds: ClassVar[float] = 1

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def plan(self, spec: Spec) -> Fleet:
        """Offers a fleet, without using the network."""

    @abstractmethod
    def check(self, plan: Plan) -> tuple[list[Finding], Any]:
        """Looks for whatever would fail. Also returns what it found, for `Spec.resolved`."""

    @abstractmethod
    def submit(self, launch: Launch, run: RunContext, log: Log) -> None:
        """Starts the job, and applies `Started` or `Queued`. It saves its handle before it acts."""

    @abstractmethod
    def reconcile(self, run: RunContext) -> list[NodeStatus]:
        """Returns each node's status. Records the agents' restarts, and ends what is done."""

    @abstractmethod
    def results(self, run: RunContext, rank: int) -> Store:
        """Returns where a node's log and results are best read now."""

    @abstractmethod
    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        """Asks the workers to save and stop, or else ends them at once."""

    def release(self, run: RunContext, log: Log, wait: bool = True) -> bool:
        """Gives back all that costs money. Without `wait`, only if the job has ended by itself."""
        return True

    def remove(self, run: RunContext, but: Collection[int] = ()) -> None:  # noqa: B027 (optional)
        """Deletes the nodes' working folders, but for these ranks'."""

    def choices(self) -> dict[str, Options]:
        """Returns the options for each type of machine that will do, in order of preference."""
        return {"": self.options}

    def claim(self, plan: Plan, record: RunRecord) -> Handle | None:
        """Returns a new attempt's handle. Raises if another computer has begun that attempt."""
        return None

    def measure_data(self) -> DataSize | None:
        """Counts the images of data that is not on this computer, if it can be reached."""
        return size_in_store(self.options)

    def try_nodes(self, launch: Launch) -> Finding:
        """Sets up and checks the nodes as `submit` would, and leaves nothing. Raises as it does."""
        detail = "they exist only once the run starts, so their packages and GPUs are checked then"
        return Finding("nodes", "ok", detail)

    def stage(self, plan: Plan, user: User) -> str | None:
        """Puts data from this computer where the nodes can get it. Returns any new `--data`."""
        return None

    def dry_run(self, plan: Plan) -> dict[str, Any]:
        """Returns what `submit` would send, as keys for the dry run's JSON."""
        return {}

    def permissions(self) -> dict[str, Any]:
        """Returns the policy or the role that a user needs."""
        return {}

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        """Returns the command that runs a line of shell in a node's folder."""
        raise UsageError(f"{run.record.provider} opens no shell on its nodes")

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        """Checks a stored record, and adjusts it for the folder that it was read from."""
        return record


class Search(NamedTuple):
    records: list[RunRecord]  # of the runs that were not known
    holding: set[str]  # the ids of all runs that still have resources
    problems: list[Error]  # what could not be searched


class NotSearchedError(Error):
    """A cloud was not searched, since there are no credentials for it. That is no failure."""


class UnusedCloudError(NotSearchedError):
    """A cloud has no credentials, and nothing on this computer suggests that it is used."""


class Cloud(Provider):
    """A provider that rents machines. It has prices, and any computer can find its runs."""

    @abstractmethod
    def seems_used(self) -> bool:
        """Guesses, with no slow import and no network, whether there may be credentials."""

    @abstractmethod
    def find_runs(self, known: set[str]) -> Search: ...

    @abstractmethod
    def capacity(self, demand: "Demand") -> "CapacityReport":
        """Asks where a fleet could be had, and changes nothing. Raises if it is found nowhere."""

    @abstractmethod
    def quote(self) -> Any:
        """Returns today's prices, for `Spec.resolved`."""

    @abstractmethod
    def alternatives(self, small: bool = False) -> list[Options]:
        """Returns the options for each large or named type of machine, or for each of the rest."""

    @abstractmethod
    def hold(self, run: RunContext, seconds: float) -> bool:
        """Keeps an ended job's machines this long. Returns False if it cannot."""

    @abstractmethod
    def can_reuse(self, run: RunContext) -> bool:
        """Whether a launch from this computer could take over the run's kept machines."""

    @abstractmethod
    def inherit(self, kept_by: RunContext, options: Options, typed: Collection[str]) -> Options:
        """Returns a new run's options on kept machines. `typed` names those given as flags."""
