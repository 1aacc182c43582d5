"""The interface of a provider, and the small protocols for what only some can do."""

import hmac
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from imagenet18.errors import Error
from imagenet18.formats.job import CompileCacheSpec, DataSpec, NodeJob
from imagenet18.formats.record import Handle, Node, RunRecord
from imagenet18.formats.states import NodeStatus
from imagenet18.formats.transitions import RunEvent
from imagenet18.plan.commands import master_address, node_commands
from imagenet18.plan.fleet import DataSize, Finding, Fleet, Spec
from imagenet18.plan.options import Options, seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.providers.remote_data import size_in_store
from imagenet18.store import is_url
from imagenet18.store.base import Store
from imagenet18.training_tools import tool_argv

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
class Job:
    """One attempt at a run, for all of its nodes."""

    plan: Plan
    token: str
    previous: RunRecord | None  # the record as the last attempt left it
    followed: bool
    secrets: dict[str, str] = field(repr=False)
    kept_by: RunContext | None = None  # another run, whose machines this one is to use
    master_key: bytes = field(default=b"", repr=False)  # for a compile cache in a bucket

    @property
    def signing_key(self) -> str:
        """The key to this plan's compile cache alone, so that a reader of it can forge no other."""
        if not self.master_key:
            return ""
        return hmac.digest(self.master_key, str(self.plan.compile_store).encode(), "sha256").hex()

    def node_jobs(self, run_id: str, deadline: float | None) -> list[NodeJob]:
        """Returns each agent's job, for the provider to add its hooks to."""
        plan, workload = self.plan, self.plan.workload
        data = None
        if workload.data and (source := workload.data.source) and plan.fleet.data_cache:
            name, url = workload.data.path.rpartition("/")[2], source if is_url(source) else None
            data = DataSpec(url, plan.fleet.data_cache, name, workload.data.variants)
        comes_later = (data and data.source) or (workload.data and workload.data.unpacked)
        compile_cache = None
        if store := plan.compile_store:
            compile_cache = CompileCacheSpec(plan.fleet.compile_cache, store, self.signing_key)
        shared = NodeJob(
            run_id=run_id,
            node=0,
            machines=plan.fleet.machines,
            results=workload.logdir,
            token=self.token,
            master_addr=master_address(plan),
            attempt=plan.attempt,
            script=workload.script,
            stall_seconds=None if workload.script else seconds_in(plan.options.stall_timeout),
            deadline=deadline,
            followed=self.followed and plan.options.max_restarts > 0,
            secrets=self.secrets,
            data=data,
            compile_cache=compile_cache,
        )
        return [
            replace(
                shared,
                node=rank,
                env=env,
                argv=argv,
                needs_weights=bool(workload.weights) and rank == 0,
                protected=list(workload.protected) if rank == 0 else [],
                check=self._check(rank, env, argv[0], has_data=not comes_later),
            )
            for rank, env, argv in node_commands(plan)
        ]

    def _check(self, rank: int, env: dict[str, str], python: str, has_data: bool) -> list[str]:
        fleet, workload = self.plan.fleet, self.plan.workload
        # A remote node's GPUs are tried first, so that a broken one is named before any start.
        gpus = (
            fleet.gpus_per_machine
            if fleet.on_gpu and (fleet.data_cache or fleet.scheduled) and not workload.script
            else 0
        )
        trainer = None if workload.script else workload.argv[2:]
        arguments = {"world": fleet.world, "node": rank, "gpus": gpus, "has_data": has_data}
        arguments["is_ours"] = python == sys.executable and not fleet.data_cache
        path = fleet.nodes[rank].env if workload.script else env
        tool = tool_argv("check_node", argv=trainer, **arguments)
        variables = [*self.plan.options.env, f"PYTHONPATH={path.get('PYTHONPATH', '')}"]
        return ["env", *variables, python, *tool]


class Provider(ABC):
    options_type: ClassVar[type[Options]] = Options
    poll_seconds: ClassVar[float] = 1
    results_outlive_nodes: ClassVar[bool] = False  # even with no artifact store
    leaves_folders: ClassVar[bool] = True  # on the nodes, after a release, until `remove`
    queues_in_submit: ClassVar[bool] = False  # so a queued run still needs the launching command

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def plan(self, spec: Spec) -> Fleet:
        """Offers a fleet, without using the network."""

    @abstractmethod
    def check(self, plan: Plan) -> tuple[list[Finding], Any]:
        """Looks for whatever would fail. Also returns what it found, for `Spec.resolved`."""

    @abstractmethod
    def submit(self, job: Job, run: RunContext, log: Log) -> None:
        """Starts the job, and applies `Started` or `Queued`. It saves its handle before it acts."""

    @abstractmethod
    def poll(self, run: RunContext) -> list[NodeStatus]:
        """Returns each node's status in the current attempt."""

    @abstractmethod
    def results(self, run: RunContext, rank: int) -> Store:
        """Returns where a node's log and results are best read now."""

    @abstractmethod
    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        """Asks the workers to save and stop, or else ends them at once."""

    def choices(self) -> dict[str, Options]:
        """Returns the options for each type of machine that will do, in order of preference."""
        return {"": self.options}

    def claim(self, plan: Plan, record: RunRecord) -> Handle | None:
        """Returns a new attempt's handle. Raises if another computer has begun that attempt."""
        return None

    def release(self, run: RunContext, log: Log, wait: bool = True) -> bool:
        """Gives back all that costs money. Without `wait`, only if the job has ended by itself."""
        return True

    def has_machines(self, record: RunRecord) -> bool:
        """Whether an attempt that is still provisioning has rented anything."""
        return False

    def remove(self, run: RunContext) -> None:  # noqa: B027 (optional)
        """Deletes the nodes' working folders."""

    def measure_data(self) -> DataSize | None:
        """Counts the images of data that is not on this computer, if it can be reached."""
        return size_in_store(self.options)

    def try_nodes(self, job: Job) -> Finding:
        """Sets up and checks the nodes as `submit` would, and leaves nothing. Raises as it does."""
        detail = "they exist only once the run starts, so their packages and GPUs are checked then"
        return Finding("nodes", "ok", detail)

    def stage(self, plan: Plan, user: User) -> str | None:
        """Puts data from this computer where the nodes can get it. Returns any new `--data`."""
        return None

    def dry_run(self, plan: Plan) -> dict[str, Any]:
        """Returns what `submit` would send, as keys for the dry run's JSON."""
        return {}

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        """Checks a stored record, and adjusts it for the folder that it was read from."""
        return record


class Search(NamedTuple):
    records: list[RunRecord]  # of the runs that were not known
    holding: set[str]  # the ids of all runs that still have resources
    problems: list[Error]  # what could not be searched


@runtime_checkable
class Discoverable(Protocol):
    """Its runs are kept in an artifact store, and can be found from another computer."""

    def find_runs(self, known: set[str]) -> Search: ...


@runtime_checkable
class HasShell(Protocol):
    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]: ...


@runtime_checkable
class HasRole(Protocol):
    def role(self) -> dict[str, Any]:
        """Returns the RBAC role that a user needs."""


@runtime_checkable
class ReusesMachines(Protocol):
    def hold(self, run: RunContext, seconds: float) -> bool:
        """Keeps an ended attempt's machines this long. Returns False if it cannot."""

    def can_reuse(self, run: RunContext) -> bool:
        """Whether a launch from this computer could take over the run's kept machines."""

    def inherit(self, kept_by: RunContext, options: Options, typed: Collection[str]) -> Options:
        """Returns a new run's options on kept machines. `typed` names those given as flags."""


@runtime_checkable
class Cloud(Protocol):
    """It has prices, a choice of machines, and permissions to ask for."""

    def quote(self) -> Any:
        """Returns today's prices, for `Spec.resolved`."""

    def alternatives(self, small: bool = False) -> list[Options]:
        """Returns the options for each large or named type of machine, or for each of the rest."""

    def permissions(self) -> dict[str, Any]: ...
