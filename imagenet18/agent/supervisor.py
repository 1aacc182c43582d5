"""A node's agent: it runs attempts with the other nodes' until the job ends or must move.

In each attempt it waits until all nodes are ready, starts the workers and watches them. Then the
nodes tell each other their outcomes, and each draws the same conclusion. After a crash they go
again in place. After anything else they save their results and end.
"""

import math
import os
import resource
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from imagenet18.agent import rental
from imagenet18.agent.compile_cache import CompileCache
from imagenet18.agent.downloader import DataDownloader
from imagenet18.agent.peers import Peers, Word
from imagenet18.agent.results import ScriptFiles, Uploader
from imagenet18.agent.workers import Workers, write_task
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.attempts import (
    Attempt,
    TimedStage,
    final_statuses,
    should_restart,
    with_outcome,
)
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import Job
from imagenet18.formats.states import Failure, NodeState, NodeStatus, State
from imagenet18.parallel import in_background
from imagenet18.signals import SignalFlag
from imagenet18.text import duration

_TICK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_JOIN_SECONDS = 120
_LEASE_SECONDS = 300
_IDLE_SECONDS = 30  # that a rented node stays once it has succeeded, in case another crashes
_GRACE_SECONDS = 900  # how long to retry a store that refuses the results
_TRIES_BEFORE_REPORTING = 2  # then the launcher is told to fetch from the node


class Supervisor:
    def __init__(self, job: Job, listener: socket.socket | None, earlier: list[Attempt]) -> None:
        """Makes this process the node's agent. `earlier` are the job's attempts so far."""
        self.job = job
        self.attempts = list(earlier)  # those that have ended
        self.attempt = job.first_attempt + len(earlier)
        self.peers = Peers(job, listener)
        self.preparation: Future[None] | None = None  # what the launcher has left to the agent
        self.files: ScriptFiles | None = None
        self._uploader: Uploader | None = None
        self._closed = threading.Event()
        self._signalled = SignalFlag()
        self._spot_notice = rental.watch_for_spot_notice(job)
        self._last_heartbeat = 0.0
        self._deadline = time.time() + job.time_limit if job.time_limit else job.deadline
        left = self._deadline - time.time() if self._deadline else math.inf
        self._stop_at = time.time() + left - names.stop_margin(left)
        self.save_seconds = names.save_seconds(left if job.rental else math.inf)
        self._take_over()

    def run(self) -> None:
        job = self.job
        self.files = ScriptFiles(job, self._closed) if job.script else None
        self._uploader = Uploader(job, self.files, self._closed) if job.upload_to else None
        while True:
            outcome = self._with_cause(_Attempt(self).run())
            self._tell(outcome)
            if not self._restarts_in_place(outcome):
                break
            self.attempts.append(self._conclude())
            self.attempt += 1
            self._write_status(NodeStatus(State.PREPARING, time.time()))
        self._finish(outcome)
        while not (job.rental or self._has_heard_all()):  # for the exit status
            self.tick(None)
        self.attempts.append(self._conclude())
        self.peers.close()

    def tick(self, state: State | NodeState | None, wait: float = _TICK_SECONDS) -> None:
        """Talks to the other agents, and shows the launcher and the lease that this one lives."""
        self.peers.exchange(wait)
        if state and time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            self._write_status(NodeStatus(state, time.time()))
            is_saving = state == NodeState.SAVING
            rental.extend_lease(self.job, _GRACE_SECONDS if is_saving else _LEASE_SECONDS)

    def wait_for(
        self, work: Callable[[], object], state: State | NodeState | None
    ) -> BaseException | None:
        """Runs a function, with heartbeats meanwhile. Returns its error, if any."""
        task = in_background(work)
        while futures.wait([task], _TICK_SECONDS).not_done:
            self.tick(state, wait=0)
        return task.exception()

    def must_stop(self) -> bool:
        is_evicted = self._signalled.is_set() or self._spot_notice.is_set()
        return is_evicted or self._is_out_of_time() or self.stop_was_requested()

    def stop_was_requested(self) -> bool:
        on_disk = Path(self.job.results, self.job.stop_file).exists()
        return on_disk or bool(self._uploader and self._uploader.stop_requested)

    def _take_over(self) -> None:
        job = self.job
        signal.signal(signal.SIGTERM, lambda *_: self._signalled.set())
        atomic_write(Path(names.JOB_FILE), replace(job, secrets={}).encode(), mode=0o600)
        write_task(job, self.attempt)
        locks.hold(Path(names.AGENT_LOCK))
        self._write_status(NodeStatus(State.PREPARING, time.time()))
        log = Path(job.results, names.log_name(job.node))
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        # Loaders and rings open many files and EFA pins memory, but a login's soft limits are low.
        for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
            hard = resource.getrlimit(limit)[1]
            for soft in (hard, 65536, 8192):  # macOS allows less than it says
                with suppress(ValueError, OSError):
                    resource.setrlimit(limit, (soft, hard))
                    break

    def _tell(self, outcome: NodeStatus) -> None:
        if self.must_stop():  # before the outcome, so that whoever has them all has heard this too
            self.peers.say("stop", self.attempt)
        self.peers.say("outcome", self.attempt, outcome.encode().decode())
        for node in self.peers.absent:
            self.peers.give_up_on(node)

    def _restarts_in_place(self, own: NodeStatus) -> bool:
        """Waits for the other nodes' outcomes, and decides as each of them does."""
        job, peers = self.job, self.peers
        is_idle = job.rental and own.state != State.FAILED
        leave_at = time.monotonic() + (_IDLE_SECONDS if is_idle else math.inf)
        while not (self._has_heard_all() or peers.heard("stop", self.attempt)):
            if time.monotonic() > leave_at:
                return False
            if self.must_stop():
                peers.say("stop", self.attempt)
            self.tick(State.RUNNING)
        if peers.gone or peers.heard("stop", self.attempt):
            return False
        ended = self._conclude()
        has_crashed = ended.state == State.FAILED
        return has_crashed and should_restart([*self.attempts, ended], job.max_restarts)

    def _has_heard_all(self) -> bool:
        heard, gone = self.peers.heard("outcome", self.attempt), self.peers.gone
        return len(heard.keys() | gone) == self.job.machines or 0 in gone

    def _conclude(self) -> Attempt:
        """Returns this attempt as it ended. A node that has told no outcome is lost."""
        heard = self.peers.heard("outcome", self.attempt)
        texts = [heard.get(node) for node in range(self.job.machines)]
        outcomes = [NodeStatus.decode(text.encode()) if text else None for text in texts]
        return with_outcome(Attempt(0, self.job.machines), final_statuses(outcomes, time.time()))

    def _finish(self, outcome: NodeStatus) -> None:
        """Saves everything, and the outcome last, since its reader may release the machines."""
        job = self.job
        if self._uploader and not self._upload(self._uploader, outcome):
            return
        if not self._uploader:
            self._write_status(outcome)
        self._closed.set()
        if job.rental:
            rental.extend_lease(job, 0 if self.stop_was_requested() else job.rental.keep_seconds)

    def _upload(self, uploader: Uploader, outcome: NodeStatus) -> bool:
        began, tries = time.monotonic(), 0

        def write(status: NodeStatus) -> None:
            stages = status.stages | {TimedStage.UPLOAD: time.monotonic() - began}
            self._write_status(replace(status, stages=stages))

        rental.extend_lease(self.job, _GRACE_SECONDS)
        while time.monotonic() - began < _GRACE_SECONDS:
            state = NodeState.SAVING if tries < _TRIES_BEFORE_REPORTING else None
            error = self.wait_for(uploader.flush, state)
            if not error:
                write(outcome)
                error = self.wait_for(uploader.send_status, None)
            if not error:
                return True
            tries += 1
            if tries >= _TRIES_BEFORE_REPORTING:
                note = f"its results could not be uploaded: {error}"
                write(replace(outcome, unsaved=True, note=note))
            self.wait_for(partial(time.sleep, min(tries, 15)), None)
        return False

    def _write_status(self, status: NodeStatus) -> None:
        job, earlier = self.job, list(map(asdict, self.attempts))
        status = replace(status, run_id=job.run_id, host=job.host)
        status = replace(status, attempt=self.attempt, earlier=earlier)
        with suppress(OSError):  # a full disk is for the workers to report
            atomic_write(Path(job.results, names.state_name(job.node)), status.encode())

    def _is_out_of_time(self) -> bool:
        has_notice = Path(self.job.results, names.TIME_LIMIT_FILE).exists()
        return has_notice or time.time() >= self._stop_at

    def _with_cause(self, outcome: NodeStatus) -> NodeStatus:
        """Adds why the workers were stopped, which decides whether the run is restarted."""
        if outcome.state != State.STOPPED or self.stop_was_requested():
            return outcome
        if self._spot_notice.is_set():
            return NodeStatus.lost("EC2 took this spot instance back", outcome.time)
        if self._is_out_of_time():
            limit = "the limit set by --max-cost or --max-hours"
            notes = [f"it reached {limit if self.job.deadline else 'its time limit'}", outcome.note]
            return replace(outcome, note="; ".join(filter(None, notes)))
        if self._signalled.is_set():
            why = "its agent got SIGTERM, as in a shutdown, a preemption or an eviction"
            return NodeStatus.lost(why, outcome.time)
        return outcome


class _Attempt:
    """One attempt on this node: from its inputs, through its workers, to its outcome."""

    def __init__(self, agent: Supervisor) -> None:
        self._agent, self._job, self._peers = agent, agent.job, agent.peers
        self._number = agent.attempt
        # Removed at the end, so that even a full disk has room for the outcome.
        self._reserve = Path(agent.job.results, f".reserve-{agent.job.node}")
        self._downloader: DataDownloader | None = None
        self._cache: CompileCache | None = None
        self._restoring: Future[None] | None = None
        self._workers: Workers | None = None
        self._early_workers: Workers | None = None  # at their barrier, until every node has data
        self._ended = threading.Event()
        self._started = time.monotonic()
        self._workers_started: float | None = None
        self._stopping_since: float | None = None

    def run(self) -> NodeStatus:
        try:
            outcome = self._watch()
        except Exception as error:
            outcome = _failed(f"the agent failed: {error}")
            with suppress(OSError):
                traceback.print_exc()
        if outcome.failure:
            self._say("failed")
        self._ended.set()
        problem = self._agent.wait_for(self._clean_up, State.RUNNING)
        self._reserve.unlink(missing_ok=True)
        if problem:
            with suppress(OSError):
                print(f"Warning: cannot list the script's files: {problem}", flush=True)
        if self._agent.files and outcome.failure:  # a script counts no steps
            failure = replace(outcome.failure, step=self._agent.files.progress)
            outcome = replace(outcome, failure=failure)
        return replace(outcome, stages=self._stages())

    def _watch(self) -> NodeStatus:
        job = self._job
        self._reserve.write_bytes(bytes(1 << 16))
        if job.data:
            self._downloader = DataDownloader(job.data, job.first_attempt)
        if job.compile_cache:
            self._cache = CompileCache(job.compile_cache, job.region, saves=job.node == 0)
        # Our own workers come first, since a peer's failure may be a result of theirs.
        steps = (
            self._check_workers,
            self._check_peers,
            self._check_stop,
            self._gather_inputs,
            self._start_workers,
        )
        wait = 0.0
        while True:
            self._agent.tick(State.RUNNING if self._workers else State.PREPARING, wait)
            wait = _TICK_SECONDS
            for step in steps:
                if outcome := step():
                    return outcome

    def _gather_inputs(self) -> NodeStatus | None:
        """Says that this node is ready once it has all that its workers need."""
        job, preparation, files = self._job, self._agent.preparation, self._agent.files
        if error := _error_of(preparation):
            return _failed(str(error), non_retryable=True)
        if self._downloader and (problem := self._downloader.problem()):
            return _failed(problem)
        if error := _error_of(self._restoring):
            return _failed(f"the script's results could not be restored: {error}")
        if self._workers or (preparation and not _has_succeeded(preparation)):
            return None
        if files and not self._restoring:
            restore = partial(files.restore, self._number, self._peers, self._ended)
            self._restoring = in_background(restore)
        if self._cache and not self._cache.ready:
            return None
        has_data = not self._downloader or self._downloader.ready
        if has_data and (not self._restoring or _has_succeeded(self._restoring)):
            self._say("ready")
        if job.data and job.data.source and not (job.script or self._early_workers):
            # The trainer imports and compiles beside the download.
            self._early_workers = Workers(job, self._number, at_barrier=True)
        return None

    def _start_workers(self) -> NodeStatus | None:
        job, absent = self._job, self._peers.absent
        if not self._workers and len(self._heard("ready")) == job.machines:
            self._workers = self._early_workers or Workers(job, self._number)
            self._workers.lift_barrier()
            self._workers_started = time.monotonic()
        if not absent or time.monotonic() - self._started < (job.start_seconds or _JOIN_SECONDS):
            return None
        nodes = f"node {', '.join(map(str, absent))}"
        if job.start_seconds and job.node == 0:
            return NodeStatus(State.LOST, time.time(), did_not_start(nodes, job.start_seconds))
        return _failed(
            f"no word from {nodes} within {job.start_seconds or _JOIN_SECONDS:.0f} s\n"
            f"Fix: let the nodes reach each other, and {job.master_addr} on "
            f"ports {job.master_port} and {job.agent_port}; or give another --master-addr",
            non_retryable=True,
        )

    def _check_workers(self) -> NodeStatus | None:
        workers, stall_seconds = self._workers, self._job.stall_seconds
        if not workers:
            return None
        if outcome := workers.outcome():
            return outcome
        if self._downloader and self._downloader.busy:
            workers.reset_stall_timer()
        if stall_seconds and workers.is_stalled(stall_seconds):
            self._say("stalled")
        if not self._heard("stalled"):
            return None
        failure = workers.explain_stall()
        time.sleep(1)  # killing ours now would wake the other nodes' ranks before their stack dump
        return NodeStatus(State.FAILED, time.time(), failure)

    def _check_peers(self) -> NodeStatus | None:
        if failed := self._heard("failed"):
            return _failed(f"node {next(iter(failed))} failed", secondary=True)
        if lost := self._peers.gone - self._heard("outcome").keys():
            return _failed(f"contact with node {min(lost)} was lost", secondary=True)
        return None

    def _check_stop(self) -> NodeStatus | None:
        if self._agent.must_stop():
            self._say("stop")
        if not self._heard("stop"):
            return None
        if not self._workers:
            self._say("unstarted")
        if not self._workers or self._heard("unstarted"):
            # The rendezvous needs every node, so nothing has trained and there is nothing to save.
            return NodeStatus(State.STOPPED, time.time())
        self._workers.ask_to_stop()
        self._stopping_since = self._stopping_since or time.monotonic()
        waited = time.monotonic() - self._stopping_since
        if waited > self._agent.save_seconds:
            note = f"the workers were killed {waited:.0f} s after SIGTERM, and may not have saved"
            return NodeStatus(State.STOPPED, time.time(), note=note)
        return None

    def _clean_up(self) -> None:
        if workers := self._workers or self._early_workers:
            workers.kill()
        if self._downloader:
            self._downloader.cancel()
        if self._cache:  # before the outcome, whose reader may end this node
            self._cache.finish()
        if self._agent.files:
            self._agent.files.scan()

    def _stages(self) -> dict[str, float]:
        started = self._workers_started
        if started is None:
            return {}
        stages: dict[str, float] = {TimedStage.WORKERS: time.monotonic() - started}
        if self._downloader:
            stages[TimedStage.DATA_WAIT] = started - self._started
        if self._downloader and self._downloader.copy_seconds and not self._agent.attempts:
            stages[TimedStage.DATA_COPY] = self._downloader.copy_seconds
        with suppress(OSError, ValueError):
            stages[TimedStage.IMPORT] = float(Path(names.IMPORT_SECONDS_FILE).read_text())
            Path(names.IMPORT_SECONDS_FILE).unlink()  # a restart on this node imports nothing cold
        return stages

    def _say(self, word: Word) -> None:
        self._peers.say(word, self._number)

    def _heard(self, word: Word) -> dict[int, object]:
        return self._peers.heard(word, self._number)


def did_not_start(nodes: str, seconds: float) -> Failure:
    """Explains why a node has stopped waiting for the rest of a scheduled job."""
    why = f"{nodes} did not start within {duration(seconds)}, so the rest gave up their places"
    return Failure(why, time.time(), non_retryable=True)


def _error_of(task: Future[None] | None) -> BaseException | None:
    return task.exception() if task and task.done() else None


def _has_succeeded(task: Future[None]) -> bool:
    return task.done() and not task.exception()


def _failed(message: str, *, secondary: bool = False, non_retryable: bool = False) -> NodeStatus:
    failure = Failure(message, time.time(), None, secondary, non_retryable)
    return NodeStatus(State.FAILED, time.time(), failure)
