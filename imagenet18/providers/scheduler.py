"""The base of the providers that submit one job to a scheduler: slurm and kubernetes.

The job replaces its lost nodes too, so this only submits it, and reads how it is doing: from its
results while the nodes send heartbeats, and otherwise from the scheduler, less and less often.
"""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.declarations import option
from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats import job as names
from imagenet18.formats.attempts import conclude, should_restart, with_outcome
from imagenet18.formats.job import Job
from imagenet18.formats.record import Node
from imagenet18.formats.states import Failure, NodeState, NodeStatus, State
from imagenet18.formats.transitions import Allocated, Placed
from imagenet18.paths import ON_NODE
from imagenet18.plan.fleet import Fleet, NodeConfig, Spec, describe_nodes, short_hash
from imagenet18.plan.options import CHANGEABLE, SIZING, Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import (
    Log,
    Provider,
    RunContext,
    is_fresh,
    planned_job,
    record_restarts,
)
from imagenet18.providers.deploy import Deployment, seed
from imagenet18.providers.nodes import REMOTE_ENV
from imagenet18.providers.survey import packing_arguments
from imagenet18.recipe.settings import TrainConfig
from imagenet18.store.base import Store
from imagenet18.store.results import read_statuses
from imagenet18.text import warn

_CORES_PER_GPU = 4  # fits nearly any GPU node
_FRESH_SECONDS = 6  # an older heartbeat only prompts a query, so a wrong clock does no harm
_SHORTEST_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class SchedulerOptions(Options):
    gpu: bool = option(True, "Ask the scheduler for GPUs.", **SIZING)
    cores: int | None = option(
        None,
        "The CPU cores to ask for, for each node.",
        left_out=f"{_CORES_PER_GPU} a GPU",
        min=1,
        max=4096,
        **CHANGEABLE,
    )


class JobState(NamedTuple):
    """What the scheduler says of a job."""

    phase: Literal["waiting", "running", "ended", "cancelled"]
    reason: str = ""
    at_fault: bool = False  # it ended through an error of its own, which another job would repeat


class SchedulerProvider(Provider):
    options: SchedulerOptions
    longest_pause: ClassVar[float]  # between two queries of the scheduler

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._state: JobState | None = None
        self._next_query = 0.0
        self._pause: float = _SHORTEST_PAUSE_SECONDS
        self._warned = False

    @abstractmethod
    def reconcile_job(self, run: RunContext) -> JobState:
        """Asks the scheduler how the job is, and ends one that can never start."""

    @abstractmethod
    def end_job(self, run: RunContext) -> None:
        """Ends the job if there is one, and returns once nothing of it runs."""

    def can_read_results_while_queued(self, run: RunContext) -> bool:
        """False if reading the results would start a pod, or keep a volume from the job."""
        return True

    def fleet(
        self, spec: Spec, where: str, python: str, job_limit: float = math.inf, **more: Any
    ) -> Fleet:
        """Returns the fleet that the options ask for. `more` has Fleet's other fields."""
        options = self.options
        for path in (options.data or "", *options.labels):
            if path.startswith(ON_NODE) and not path.removeprefix(ON_NODE).startswith(("/", "~")):
                raise UsageError(f"{path} is a relative path", "write node:/PATH or node:~/PATH")
        machines, each = options.machines or spec.machines or 1, options.gpus_per_machine or 1
        on_gpu = spec.device == "cuda" or (options.gpu and spec.device != "cpu")
        node = NodeConfig(python, env=REMOTE_ENV, interface=options.interface)
        return Fleet(
            summary=f"{describe_nodes(machines, each, on_gpu)}, {where}",
            nodes=(node,) * machines,
            gpus_per_machine=each,
            on_gpu=on_gpu,
            compile_cache="compile-cache",  # on the node's own disk, since it has locks
            key=where,
            setup=(),
            job_limit=job_limit,
            packs_data=True,
            destination="the cluster",
            resolved=spec.resolved,
            **more,
        )

    def allocate(self, plan: Plan, run: RunContext, workdir: str, folder: str, name: str) -> Node:
        """Records the nodes, which share `folder`. Returns that folder as a node to upload to."""
        results = f"{folder}/{plan.workload.logdir}"
        node = Node(0, "", plan.fleet.nodes[0].python, workdir, folder, results)
        nodes = [replace(node, rank=rank) for rank in range(plan.fleet.machines)]
        run.apply(Allocated(nodes), required=True)
        return replace(node, rank=-1, host=name)

    def reconcile(self, run: RunContext) -> list[NodeStatus]:
        try:
            return self._reconcile(run)
        except UnreachableError as error:
            if not self._warned:
                warn(f"Warning: {error}")
            self._warned = True
            return [NodeStatus(NodeState.UNREACHABLE, time.time())] * run.record.machines

    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        with _stopping(run) if graceful else nullcontext():
            if graceful and self.reconcile_job(run).phase == "running":
                self.results(run, 0).write(names.stop_name(run.record.job), b"stop\n")
            else:
                self.end_job(run)
        self._state = None

    def send_inputs(self, deployment: Deployment, log: Log) -> None:
        """Puts the data, the weights and any earlier results in the folder that the nodes share."""
        (node,) = deployment.nodes
        if uploader := deployment.send_inputs(log):
            uploader.finish()
        if deployment.job.first_attempt > 1:
            self.carry_over(deployment.run, deployment.connect(node).files(node.results))

    def carry_over(self, run: RunContext, results: Store) -> None:
        """Readies the results for a resume. If they were removed, it sends the fetched copy."""
        ranks = range(max(attempt.machines for attempt in run.record.attempts))
        present = results.sizes()
        if statuses := [name for name in map(names.state_name, ranks) if name in present]:
            results.remove(statuses)
        seed(run.folder, results, ranks, is_new=names.log_name(0) not in present)

    def _reconcile(self, run: RunContext) -> list[NodeStatus]:
        machines = len(run.record.nodes)
        if not machines:
            return []
        if self.can_read_results_while_queued(run):
            statuses, is_over = self._read(run)
            if is_over or _are_alive(statuses):
                self._state = None  # which also resets the back-off
                return list(filter(None, statuses))
        state, stopping = self._query(run), _stop_file(run).exists()
        if state.phase == "waiting" and stopping:  # it was requeued just as it was asked to stop
            self.end_job(run)
            state = self._state = JobState("cancelled")
        if state.phase == "waiting":
            return [NodeStatus(State.QUEUED, time.time(), note=state.reason)] * machines
        try:
            statuses, is_over = self._read(run)
        except UnreachableError:
            # The error that ended a job may also block access to its results.
            if not state.at_fault:
                raise
            statuses, is_over = [None] * machines, False
        if is_over:
            return list(filter(None, statuses))
        if state.phase != "running":
            return _after_the_job(statuses, JobState("cancelled") if stopping else state)
        if all(each and each.final for each in statuses):
            why = f"it is restarting, after: {conclude(list(filter(None, statuses))).error}"
            return [NodeStatus(State.QUEUED, time.time(), note=why)] * machines
        return [each or NodeStatus(State.PREPARING, time.time()) for each in statuses]

    def _read(self, run: RunContext) -> tuple[list[NodeStatus | None], bool]:
        """Records the job's restarts. Returns the statuses, and whether they are the last."""
        store, first = self.results(run, 0), run.record.job
        stored = [
            _upgrade(each, store, first) for each in read_statuses(store, run.record.machines)
        ]
        record_restarts(run, stored)
        statuses = [
            each if each and each.attempt == run.record.attempt else None for each in stored
        ]
        written = list(filter(None, statuses))
        if len(written) < len(statuses):
            return statuses, False
        hosts = [each.host for each in written]
        if hosts != [node.host for node in run.record.nodes]:
            run.apply(Placed(hosts))
        if not all(each.final for each in written):
            return statuses, False
        *earlier, last = run.record.attempts[first - 1 :]
        goes_on = should_restart([*earlier, with_outcome(last, written)], self.options.max_restarts)
        return statuses, not goes_on or store.has(names.stop_name(first))

    def _query(self, run: RunContext) -> JobState:
        if not self._state or time.monotonic() >= self._next_query:
            earlier, self._state = self._state, self.reconcile_job(run)
            changed = not earlier or earlier.phase != self._state.phase
            self._pause = _SHORTEST_PAUSE_SECONDS if changed else 1.5 * self._pause
            self._pause = min(self._pause, self.longest_pause)
            self._next_query = time.monotonic() + self._pause
        return self._state


def _upgrade(status: NodeStatus | None, store: Store, first: int) -> NodeStatus | None:
    """Adds the earlier attempts to a status of 902c1a1, which kept them in a file of their own."""
    if not status or status.earlier or status.attempt <= first:
        return status
    attempts = json.loads(store.read(f".attempts-{first}.json") or "{}").get("attempts", [])
    return replace(status, earlier=attempts[: status.attempt - first])


def cores_of(options: SchedulerOptions, fleet: Fleet) -> int:
    return options.cores or fleet.gpus_per_machine * (_CORES_PER_GPU if fleet.on_gpu else 1)


def batch_job(plan: Plan, cache: str, start_seconds: float, **more: Any) -> Job:
    """Describes the plan's job. It depends on nothing else, so a dry run shows the real one."""
    options, data, pack = plan.options, plan.workload.data, dict[str, Any]()
    if plan.workload.logdir != TrainConfig.logdir:
        raise UsageError("a scheduled job's results go in its own folder", "leave --logdir out")
    if data and data.unpacked:
        pack = packing_arguments(options, data.unpacked, data)
        pack |= {"link": data.path, "packs": f"{cache}/packs"}
        if options.labels:
            pack["labels"] = [path.removeprefix(ON_NODE) for path in options.labels]
    job = planned_job(plan, short_hash(plan.run))
    return replace(job, inherits_pythonpath=True, pack=pack, start_seconds=start_seconds, **more)


def _stop_file(run: RunContext) -> Path:
    """Returns the file that exists once the job is asked to stop."""
    return run.folder / f".stopping-{run.record.job}"


@contextmanager
def _stopping(run: RunContext) -> Iterator[None]:
    """Creates the stop file first, so other commands see a stopped job and not a lost one."""
    with ExitStack() as on_error:
        with ignoring(OSError):
            _stop_file(run).touch(exist_ok=False)
            on_error.callback(_stop_file(run).unlink, missing_ok=True)
        yield
        on_error.pop_all()


def _are_alive(statuses: list[NodeStatus | None]) -> bool:
    fresh = [each for each in statuses if each and is_fresh(each, _FRESH_SECONDS)]
    return len(fresh) == len(statuses) and not all(each.final for each in fresh)


def _after_the_job(statuses: list[NodeStatus | None], state: JobState) -> list[NodeStatus]:
    """Returns the nodes' outcomes when the job has ended before they all said that it should."""
    now = time.time()
    if state.phase == "cancelled":
        return [NodeStatus(State.STOPPED, now, note=state.reason)] * len(statuses)
    if any(each and each.failure and each.failure.non_retryable for each in statuses):
        lost = NodeStatus(State.LOST, now, Failure(state.reason, now, non_retryable=True))
        return [each if each and each.final else lost for each in statuses]
    ended = [each for each in statuses if each and each.final]
    before = f"{conclude(ended).error}; then " if len(ended) == len(statuses) else ""
    # The end of the last attempt is known better from the heartbeats than from now.
    last = max((each.time for each in statuses if each), default=now)
    failure = Failure(before + state.reason, last, non_retryable=True)  # the job has had its tries
    return [NodeStatus(State.FAILED if state.at_fault else State.LOST, last, failure)] * len(
        statuses
    )
