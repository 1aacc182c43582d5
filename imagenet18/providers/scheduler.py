"""The base of the providers that submit one job to a scheduler: slurm and kubernetes.

The job restarts itself, so this only submits it, and reads how it is doing: from its results
while the nodes send heartbeats, and otherwise from the scheduler, less and less often.
"""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import UnreachableError
from imagenet18.formats import job as names
from imagenet18.formats.attempts import conclude, should_restart, with_outcome
from imagenet18.formats.batch import BatchJob
from imagenet18.formats.record import Handle, Node, RunRecord
from imagenet18.formats.states import Failure, NodeState, NodeStatus, State
from imagenet18.formats.transitions import Allocated, Placed, Restarted
from imagenet18.paths import ON_NODE
from imagenet18.plan.fleet import Fleet, NodeConfig, Spec, describe_nodes, short_hash
from imagenet18.plan.options import CHANGEABLE, SIZING, Options, option
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import parse_env
from imagenet18.providers import script_results
from imagenet18.providers.base import Job, Log, Provider, RunContext
from imagenet18.providers.deploy import Deployment
from imagenet18.providers.nodes import is_fresh
from imagenet18.providers.remote_nodes import REMOTE_ENV
from imagenet18.providers.results import upload_files
from imagenet18.providers.survey import packing_arguments
from imagenet18.store.base import Store
from imagenet18.store.statuses import read_attempt_log, read_statuses
from imagenet18.text import warn
from imagenet18.training_tools import tool_argv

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


@dataclass(frozen=True)
class SchedulerHandle(Handle):
    first_attempt: int = 1  # the one that was submitted


class JobState(NamedTuple):
    """What the scheduler says of a job."""

    phase: Literal["waiting", "running", "ended", "cancelled"]
    reason: str = ""
    at_fault: bool = False  # it ended through an error of its own, which another job would repeat


class SchedulerProvider(Provider):
    options: SchedulerOptions
    results_outlive_nodes = True
    longest_pause: ClassVar[float]  # between two queries of the scheduler

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._state: JobState | None = None
        self._next_query = 0.0
        self._pause: float = _SHORTEST_PAUSE_SECONDS
        self._warned = False

    @abstractmethod
    def job_state(self, run: RunContext) -> JobState:
        """Asks the scheduler."""

    @abstractmethod
    def end_job(self, run: RunContext) -> None:
        """Ends the job if there is one, and returns once nothing of it runs."""

    def can_read_results_while_queued(self, run: RunContext) -> bool:
        """False if reading the results would start a pod, or keep a volume from the job."""
        return True

    def claim(self, plan: Plan, record: RunRecord) -> SchedulerHandle:
        return SchedulerHandle(first_attempt=plan.attempt)

    def fleet(self, spec: Spec, where: str, python: str, **more: Any) -> Fleet:
        """Returns the fleet that the options ask for. `more` has Fleet's other fields."""
        options = self.options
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
            scheduled=True,
            resolved=spec.resolved,
            **more,
        )

    def allocate(self, job: Job, run: RunContext, workdir: str, folder: str, name: str) -> Node:
        """Records the nodes, which share `folder`. Returns that folder as a node to upload to."""
        plan = job.plan
        results = f"{folder}/{plan.workload.logdir}"
        node = Node(0, "", plan.fleet.nodes[0].python, workdir, folder, results)
        nodes = [replace(node, rank=rank) for rank in range(plan.fleet.machines)]
        run.apply(Allocated(nodes), required=True)
        return replace(node, rank=-1, host=name)

    def poll(self, run: RunContext) -> list[NodeStatus]:
        try:
            return self._poll(run)
        except UnreachableError as error:
            if not self._warned:
                warn(f"Warning: {error}")
            self._warned = True
            return [NodeStatus(NodeState.UNREACHABLE, time.time())] * run.record.machines

    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        with _stopping(run) if graceful else nullcontext():
            if graceful and self.job_state(run).phase == "running":
                self.results(run, 0).write(names.stop_name(first_attempt(run.record)), b"stop\n")
            else:
                self.end_job(run)
        self._state = None

    def send_inputs(self, deployment: Deployment, log: Log) -> None:
        """Puts the data, the weights and any earlier results in the folder that the nodes share."""
        run, (node,) = deployment.run, deployment.nodes
        if uploader := deployment.send_data(log):
            uploader.finish()
        files = deployment.connect(node).files(node.folder)
        if deployment.job.plan.workload.weights and not files.has(names.INITIAL_WEIGHTS):
            upload_files(run.folder, files, [names.INITIAL_WEIGHTS])
        if deployment.job.previous:
            self.seed(run, deployment.connect(node).files(node.results))

    def seed(self, run: RunContext, results: Store) -> None:
        """Readies the results for a resume. If they were removed, it sends the fetched copy."""
        present = results.sizes()
        if statuses := [
            n for n in map(names.state_name, range(run.record.machines)) if n in present
        ]:
            results.remove(statuses)
        if names.log_name(0) not in present:
            ranks = range(run.record.machines)
            upload_files(run.folder, results, [n for r in ranks for n in names.inherited_names(r)])
            script_results.upload_all(run.folder, results)
        elif not present.keys() & set(names.RESUME_FILES):  # set aside as damaged
            upload_files(run.folder, results, names.RESUME_FILES)

    def _poll(self, run: RunContext) -> list[NodeStatus]:
        if not (machines := len(run.record.nodes)):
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
        store, first = self.results(run, 0), first_attempt(run.record)
        attempts = read_attempt_log(store, first).attempts
        if first + len(attempts) - 1 > run.record.attempt:
            run.apply(Restarted(first, attempts))
        statuses = read_statuses(store, run.record.machines, run.record.attempt)
        written = list(filter(None, statuses))
        if not attempts or len(written) < len(statuses):
            return statuses, False
        if (hosts := [each.host for each in written]) != [n.host for n in run.record.nodes]:
            run.apply(Placed(hosts))
        if not all(each.final for each in written):
            return statuses, False
        attempts[-1] = with_outcome(attempts[-1], written)
        goes_on = should_restart(attempts, self.options.max_restarts)
        return statuses, not goes_on or store.has(names.stop_name(first))

    def _query(self, run: RunContext) -> JobState:
        if not self._state or time.monotonic() >= self._next_query:
            earlier, self._state = self._state, self.job_state(run)
            changed = not earlier or earlier.phase != self._state.phase
            self._pause = _SHORTEST_PAUSE_SECONDS if changed else 1.5 * self._pause
            self._pause = min(self._pause, self.longest_pause)
            self._next_query = time.monotonic() + self._pause
        return self._state


def first_attempt(record: RunRecord) -> int:
    return int(record.handle.get("first_attempt", 1))


def cores_of(options: SchedulerOptions, fleet: Fleet) -> int:
    return options.cores or fleet.gpus_per_machine * (_CORES_PER_GPU if fleet.on_gpu else 1)


def batch_job(plan: Plan, cache: str, start_seconds: float, **more: Any) -> BatchJob:
    """Describes the plan's job. It depends on nothing else, so a dry run shows the real one."""
    options, workload, pack = plan.options, plan.workload, list[str]()
    if (data := workload.data) and data.unpacked:
        recipe = packing_arguments(options, data.unpacked, data)
        if options.labels:
            recipe["labels"] = [path.removeprefix(ON_NODE) for path in options.labels]
        tool = tool_argv("link_or_pack", link=data.path, packs=f"{cache}/packs", **recipe)
        pack = [plan.fleet.nodes[0].python, *tool]
    job = Job(plan, "", None, False, {}).node_jobs(short_hash(plan.run), None)[0]
    return BatchJob(
        job=replace(job, first_attempt=plan.attempt, protected=[]),
        max_restarts=options.max_restarts,
        processes=plan.fleet.gpus_per_machine,
        on_gpu=plan.fleet.on_gpu,
        start_seconds=start_seconds,
        has_code=bool(workload.code),
        packages=list(workload.packages),
        pip=list(options.pip),
        pack=pack,
        files={name: content.decode() for name, content in workload.files.items()},
        env=parse_env(options.env),
        secrets=list(options.secret),
        **more,
    )


def _stop_file(run: RunContext) -> Path:
    """Returns the file that exists once the job is asked to stop."""
    return run.folder / f".stopping-{first_attempt(run.record)}"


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
        lost = NodeStatus.lost(state.reason, now)
        return [each if each and each.final else lost for each in statuses]
    ended = [each for each in statuses if each and each.final]
    before = f"{conclude(ended).error}; then " if len(ended) == len(statuses) else ""
    # The end of the last attempt is known better from the heartbeats than from now.
    last = max((each.time for each in statuses if each), default=now)
    outcome = State.FAILED if state.at_fault else State.LOST
    return [NodeStatus(outcome, last, Failure(before + state.reason, last))] * len(statuses)
