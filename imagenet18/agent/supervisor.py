"""Supervises one node: waits for the other nodes, starts the workers, and records the outcome."""

import math
import signal
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent import lease, outputs, spot
from imagenet18.agent.compile_cache import CompileCache
from imagenet18.agent.downloader import DataDownloader
from imagenet18.agent.peers import Peers
from imagenet18.agent.steps import SetupSteps
from imagenet18.agent.uploader import ResultUploader
from imagenet18.agent.workers import Workers
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import (
    IMPORT_SECONDS_FILE,
    TIME_LIMIT_FILE,
    NodeJob,
    save_seconds,
    state_name,
    stop_margin,
)
from imagenet18.formats.stages import TimedStage
from imagenet18.formats.states import Failure, NodeStatus, State
from imagenet18.signal_flag import SignalFlag
from imagenet18.text import duration

_TICK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1


class Supervisor:
    def __init__(self, job: NodeJob, peers: Peers, steps: SetupSteps | None = None) -> None:
        self._job = job
        self._peers = peers
        self._steps = steps
        # Removed at the end, so that even a full disk has room for the outcome.
        self._reserve = Path(job.results, f".reserve-{job.node}")
        self._uploader: ResultUploader | None = None
        self._downloader: DataDownloader | None = None
        self._cache: CompileCache | None = None
        self._workers: Workers | None = None
        self._early_workers: Workers | None = None  # at their barrier, until every node has data
        self.signalled = SignalFlag()
        self._spot_notice = spot.watch_for_notice() if job.spot_notices else threading.Event()
        self._started = time.monotonic()
        self._workers_started: float | None = None
        self._stopping_since: float | None = None
        left = job.deadline - time.time() if job.deadline else math.inf
        self._stop_at = time.time() + left - stop_margin(left)
        self._save_seconds = save_seconds(left if job.lease else math.inf)

    def run(self) -> NodeStatus:
        job = self._job
        signal.signal(signal.SIGTERM, lambda *_: self.signalled.set())
        try:
            outcome = self._with_cause(self._watch())
        except Exception as error:
            outcome = _failed(f"the agent failed: {error}")
            with suppress(OSError):
                traceback.print_exc()
        if outcome.state == State.FAILED or (outcome.failure and outcome.failure.non_retryable):
            self._peers.broadcast("failed")
        self._peers.close()
        if workers := self._workers or self._early_workers:
            workers.kill()
        if self._downloader:
            self._downloader.cancel()
        if self._cache:  # before the outcome, whose reader may end this node
            self._cache.finish()
        self._reserve.unlink(missing_ok=True)
        progress = outputs.scan(job)
        if job.script and outcome.failure:  # a script counts no steps
            outcome = replace(outcome, failure=replace(outcome.failure, step=progress))
        keep = job.lease.keep_seconds if job.lease and not self._stop_was_requested() else 0
        outcome = replace(outcome, stages=self._stages())
        if not self._uploader:
            write_status(job, outcome)
        elif not self._upload(self._uploader, outcome):
            return outcome
        restartable = outcome.state == State.FAILED and job.followed
        lease.extend(job, max(keep, lease.LINGER_SECONDS * restartable))
        return outcome

    def _upload(self, uploader: ResultUploader, outcome: NodeStatus) -> bool:
        began = time.monotonic()

        def write(status: NodeStatus) -> None:
            stages = status.stages | {TimedStage.UPLOAD: time.monotonic() - began}
            write_status(self._job, replace(status, stages=stages))

        return uploader.finish(outcome, write)

    def _stages(self) -> dict[str, float]:
        if (started := self._workers_started) is None:
            return {}
        stages: dict[str, float] = {TimedStage.WORKERS: time.monotonic() - started}
        if self._downloader:
            stages[TimedStage.DATA_WAIT] = started - self._started
            if seconds := self._downloader.copy_seconds:
                stages[TimedStage.DATA_COPY] = seconds
        with suppress(OSError, ValueError):
            stages[TimedStage.IMPORT] = float(Path(IMPORT_SECONDS_FILE).read_text())
            Path(IMPORT_SECONDS_FILE).unlink()  # a restart on this node imports nothing cold
        return stages

    def _watch(self) -> NodeStatus:
        job, last_heartbeat = self._job, 0.0
        self._uploader = ResultUploader(job, job.upload_to) if job.upload_to else None
        self._downloader = DataDownloader(job.data, job.attempt) if job.data else None
        tracker = outputs.OutputTracker(job) if job.script else None
        if job.compile_cache:
            self._cache = CompileCache(job.compile_cache, job.region, saves=job.node == 0)
        inputs = [each for each in (self._downloader, tracker, self._steps, self._cache) if each]
        self._reserve.write_bytes(bytes(1 << 16))
        # Our own workers come first, since a peer's failure may be a result of theirs.
        checks = (self._check_workers, self._check_peers, self._check_stop, self._start_workers)
        while True:
            self._start_early_workers()
            self._peers.ready = all(each.ready for each in inputs)
            self._peers.exchange(_TICK_SECONDS)
            for each in inputs:
                if problem := each.problem():
                    return _failed(problem, non_retryable=each is self._steps)
            if outcome := next(filter(None, (check() for check in checks)), None):
                return outcome
            if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS:
                last_heartbeat = time.monotonic()
                state = State.RUNNING if self._workers else State.PREPARING
                write_status(job, NodeStatus(state, time.time()))
                lease.extend(job, lease.RENEWAL_SECONDS)

    def _check_workers(self) -> NodeStatus | None:
        if not (workers := self._workers):
            return None
        if outcome := workers.outcome():
            return outcome
        if self._downloader and self._downloader.busy:
            workers.reset_stall_timer()
        if self._job.stall_seconds and workers.is_stalled(self._job.stall_seconds):
            self._peers.broadcast("stalled")
        if "stalled" not in self._peers.heard:
            return None
        failure = workers.explain_stall()
        time.sleep(1)  # killing ours now would wake the other nodes' ranks before their stack dump
        return NodeStatus(State.FAILED, time.time(), failure)

    def _check_peers(self) -> NodeStatus | None:
        heard = self._peers.heard
        if "failed" in heard:
            return _failed(f"node {heard['failed']} failed", secondary=True)
        if "lost" in heard:
            return _failed(f"contact with node {heard['lost']} was lost", secondary=True)
        return None

    def _check_stop(self) -> NodeStatus | None:
        evicted = self.signalled.is_set() or self._spot_notice.is_set() or self._is_out_of_time()
        if evicted or self._stop_was_requested():
            self._peers.broadcast("stop")
        if "stop" not in self._peers.heard:
            return None
        if not self._workers:
            self._peers.broadcast("unstarted")
        if not self._workers or "unstarted" in self._peers.heard:
            # The rendezvous needs every node, so nothing has trained and there is nothing to save.
            return NodeStatus(State.STOPPED, time.time())
        self._workers.ask_to_stop()
        self._stopping_since = self._stopping_since or time.monotonic()
        waited = time.monotonic() - self._stopping_since
        if waited > self._save_seconds:
            note = f"the workers were killed {waited:.0f} s after SIGTERM, and may not have saved"
            return NodeStatus(State.STOPPED, time.time(), note=note)
        return None

    def _start_early_workers(self) -> None:
        """Lets the trainer import and compile beside the download."""
        job = self._job
        if self._workers or self._early_workers or (self._cache and not self._cache.ready):
            return
        if job.data and job.data.source and not (job.script or self._steps):
            self._early_workers = Workers(job, at_barrier=True)

    def _start_workers(self) -> NodeStatus | None:
        job = self._job
        if self._workers:
            return None
        if "go" in self._peers.heard:
            self._workers = self._early_workers or Workers(job)
            self._workers.lift_barrier()
            self._workers_started = time.monotonic()
        elif self._peers.absent and time.monotonic() - self._started > job.join_seconds:
            absent = f"node {', '.join(map(str, self._peers.absent))}"
            if job.first_attempt and job.node == 0:
                return NodeStatus(State.LOST, time.time(), did_not_start(absent, job.join_seconds))
            return _failed(
                f"no word from {absent} within {job.join_seconds:.0f} s\n"
                f"Fix: let the nodes reach each other, and {job.master_addr} on "
                f"ports {job.master_port} and {job.agent_port}; or give another --master-addr",
                non_retryable=True,
            )
        return None

    def _is_out_of_time(self) -> bool:
        notified = self._job.first_attempt and Path(self._job.results, TIME_LIMIT_FILE).exists()
        return bool(notified) or time.time() >= self._stop_at

    def _stop_was_requested(self) -> bool:
        on_disk = Path(self._job.results, self._job.stop_file).exists()
        return on_disk or bool(self._uploader and self._uploader.stop_requested)

    def _with_cause(self, outcome: NodeStatus) -> NodeStatus:
        """Adds why the workers were stopped, which decides whether the run is restarted."""
        if outcome.state != State.STOPPED or self._stop_was_requested():
            return outcome
        if self._spot_notice.is_set():
            return NodeStatus.lost("EC2 took this spot instance back", outcome.time)
        scheduled = self._job.first_attempt
        if self._is_out_of_time():
            limit = "its time limit" if scheduled else "the limit set by --max-cost or --max-hours"
            notes = [f"it reached {limit}", outcome.note]
            return replace(outcome, note="; ".join(filter(None, notes)))
        if self.signalled.is_set():
            cause = "a preemption or an eviction" if scheduled else "a shutdown"
            return NodeStatus.lost(f"its agent got SIGTERM, as in {cause}", outcome.time)
        return outcome


def write_status(job: NodeJob, status: NodeStatus) -> None:
    stamped = replace(status, run_id=job.run_id, attempt=job.attempt, host=job.host)
    with suppress(OSError):  # a full disk is for the workers to report
        atomic_write(Path(job.results, state_name(job.node)), stamped.encode())


def did_not_start(nodes: str, seconds: float) -> Failure:
    """Explains why a node has stopped waiting for the rest of a scheduled job."""
    why = f"{nodes} did not start within {duration(seconds)}, so the rest gave up their places"
    return Failure(why, time.time(), non_retryable=True)


def _failed(message: str, *, secondary: bool = False, non_retryable: bool = False) -> NodeStatus:
    failure = Failure(message, time.time(), None, secondary, non_retryable)
    return NodeStatus(State.FAILED, time.time(), failure)
