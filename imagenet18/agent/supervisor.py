"""One node's part in a run, from waiting for the others to recording how it ended."""

import signal
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from imagenet18.agent.delivery import Courier
from imagenet18.agent.peers import Peers
from imagenet18.agent.tenancy import Tenancy
from imagenet18.agent.workers import Workers
from imagenet18.formats.job import Failure, Job, Report, log_name, state_name, stop_name, task_name
from imagenet18.store.folder import FolderStore

JOIN_SECONDS = 120
STOP_SECONDS = 100  # inside a spot notice's two minutes
# At start-up and at a change of phase, the stall allowance is multiplied, and has a floor.
_PATIENCE, _LEAST_PATIENT_SECONDS = 4, 120
_TICK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_BALLAST = ".ballast"  # removed at the end, so that even a full disk has room for the outcome


class Supervisor:
    def __init__(self, job: Job, peers: Peers) -> None:
        self._job = job
        self._peers = peers
        self._results = Path(job.results)
        self._tenancy: Tenancy | None = None
        self._courier: Courier | None = None
        self._workers: Workers | None = None
        self._signalled = False
        self._born = time.monotonic()
        self._stopping_since: float | None = None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            outcome = self._explain(self._watch())
        except Exception as error:
            outcome = _failed(f"the agent failed: {error}")
            with suppress(OSError):
                traceback.print_exc()
        if outcome.state == "failed":
            self._peers.tell("failed")
        self._peers.close()
        if self._workers:
            self._workers.kill()
        if self._courier:
            self._courier.cancel()
        (self._results / f"{_BALLAST}-{self._job.node}").unlink(missing_ok=True)
        if self._tenancy:
            self._tenancy.leave(outcome, partial(report, self._job), self._stop_was_requested())
        else:
            report(self._job, outcome)

    def _watch(self) -> Report:
        job, beat = self._job, 0.0
        self._tenancy = Tenancy(job, job.rental) if job.rental else None
        self._courier = Courier(job.delivery) if job.delivery else None
        (self._results / f"{_BALLAST}-{job.node}").write_bytes(bytes(1 << 16))
        checks = (self._own_news, self._stall, self._bad_news, self._stop, self._start)
        while True:
            self._peers.ready = not self._courier or self._courier.ready
            self._peers.exchange(_TICK_SECONDS)
            # Our own workers first: a peer's failure may be only the echo of theirs.
            if outcome := next(filter(None, (check() for check in checks)), None):
                return outcome
            if time.monotonic() - beat > _HEARTBEAT_SECONDS:
                beat = time.monotonic()
                report(job, Report("running" if self._workers else "preparing", time.time()))
                if self._tenancy:
                    self._tenancy.renew()

    def _own_news(self) -> Report | None:
        if self._courier and (problem := self._courier.problem()):
            return _failed(problem)
        return self._workers.outcome() if self._workers else None

    def _stall(self) -> Report | None:
        if not self._workers:
            return None
        if self._courier and self._courier.busy:
            self._workers.excuse()
        allowance = self._job.stall_seconds
        if self._workers.is_stalled(allowance, max(_PATIENCE * allowance, _LEAST_PATIENT_SECONDS)):
            self._peers.tell("stalled")
        if "stalled" not in self._peers.news:
            return None
        failure = self._workers.explain_stall()
        time.sleep(1)  # killing ours now would wake the other nodes' ranks before they are asked
        return Report("failed", time.time(), failure)

    def _bad_news(self) -> Report | None:
        news = self._peers.news
        if "failed" in news:
            return _failed(f"node {news['failed']} failed", echo=True)
        if "lost" in news:
            return _failed(f"contact with node {news['lost']} was lost", echo=True)
        return None

    def _stop(self) -> Report | None:
        tenancy = self._tenancy
        evicted = self._signalled or (tenancy and (tenancy.reclaimed or tenancy.out_of_time))
        if evicted or self._stop_was_requested():
            self._peers.tell("stop")
        if "stop" not in self._peers.news:
            return None
        if not self._workers:
            return Report("stopped", time.time())
        self._workers.ask_to_stop()
        self._stopping_since = self._stopping_since or time.monotonic()
        if time.monotonic() - self._stopping_since > STOP_SECONDS:
            note = f"the workers were killed after {STOP_SECONDS} s, without a new checkpoint"
            return Report("stopped", time.time(), note=note)
        return None

    def _start(self) -> Report | None:
        job = self._job
        if self._workers:
            return None
        if "go" in self._peers.news:
            script = self._results / task_name(job.node)
            log = self._results / log_name(job.node)
            self._workers = Workers(script, log)
        elif self._peers.absent and time.monotonic() - self._born > JOIN_SECONDS:
            absent = ", ".join(map(str, self._peers.absent))
            return _failed(
                f"no word from node {absent} within {JOIN_SECONDS} s\nFix: let the nodes reach "
                f"each other, and {job.master_addr} on ports {job.master_port} and "
                f"{job.agent_port}; or give another --master-addr",
                lasting=True,
            )
        return None

    def _stop_was_requested(self) -> bool:
        through_s3 = bool(self._tenancy and self._tenancy.stop_requested)
        on_disk = (self._results / stop_name(self._job.attempt)).exists()
        return through_s3 or on_disk

    def _explain(self, outcome: Report) -> Report:
        """To the workers every stop is alike. To whoever might resume the run, they are not."""
        if outcome.state != "stopped" or self._stop_was_requested():
            return outcome
        if self._tenancy and self._tenancy.reclaimed:
            return Report.lost("EC2 took this spot instance back", outcome.time)
        if self._tenancy and self._tenancy.out_of_time:
            return replace(outcome, note="it reached the limit set by --max-cost or --max-hours")
        if self._signalled:
            return Report.lost("its agent got SIGTERM, as when a machine shuts down", outcome.time)
        return outcome

    def _on_signal(self, *_: object) -> None:
        self._signalled = True


def report(job: Job, state: Report) -> None:
    stamped = replace(state, run_id=job.run_id, attempt=job.attempt)
    with suppress(OSError):  # a full disk is for the workers to report
        FolderStore(Path(job.results)).write(state_name(job.node), stamped.encode())


def _failed(message: str, *, echo: bool = False, lasting: bool = False) -> Report:
    return Report("failed", time.time(), Failure(message, time.time(), echo=echo, lasting=lasting))
