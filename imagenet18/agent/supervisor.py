"""One node's part in a run, from waiting for the others to recording how it ended."""

import signal
import time
import traceback
from dataclasses import replace
from pathlib import Path

from imagenet18.agent.peers import Peers
from imagenet18.agent.workers import Workers
from imagenet18.formats.job import (
    STOP_REQUEST,
    Failure,
    Job,
    Report,
    log_name,
    state_name,
    task_name,
)
from imagenet18.store.folder import FolderStore

JOIN_SECONDS = 120
STOP_SECONDS = 120
_TICK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1


class Supervisor:
    def __init__(self, job: Job, peers: Peers) -> None:
        self._job = job
        self._peers = peers
        self._results = Path(job.results)
        self._workers: Workers | None = None
        self._signalled = False
        self._born = time.monotonic()
        self._stopping_since: float | None = None

    def run(self) -> Report:
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            outcome = self._watch()
        except Exception as error:
            outcome = _failed(f"the agent failed: {error}")
            traceback.print_exc()
        if outcome.state == "failed":
            self._peers.tell("failed")
        self._peers.close()
        if self._workers:
            self._workers.kill()
        report(self._job, outcome)
        return outcome

    def _watch(self) -> Report:
        beat = 0.0
        while True:
            self._peers.exchange(_TICK_SECONDS)
            # Our own workers first: a peer's failure may be only the echo of theirs.
            own = self._workers.outcome() if self._workers else None
            if outcome := own or self._bad_news() or self._handle_stop() or self._handle_start():
                return outcome
            if time.monotonic() - beat > _HEARTBEAT_SECONDS:
                beat = time.monotonic()
                report(self._job, Report("running" if self._workers else "preparing", time.time()))

    def _bad_news(self) -> Report | None:
        news = self._peers.news
        if "failed" in news:
            return _failed(f"node {news['failed']} failed", echo=True)
        if "lost" in news:
            return _failed(f"contact with node {news['lost']} was lost", echo=True)
        return None

    def _handle_stop(self) -> Report | None:
        if self._signalled or (self._results / STOP_REQUEST).exists():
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

    def _handle_start(self) -> Report | None:
        job = self._job
        if self._workers:
            return None
        if "go" in self._peers.news:
            script, log = self._results / task_name(job.node), self._results / log_name(job.node)
            self._workers = Workers(script, log)
        elif time.monotonic() - self._born > JOIN_SECONDS:
            absent = ", ".join(map(str, self._peers.absent))
            who = f"node {absent}" if absent else "some nodes"
            return _failed(
                f"no word from {who} within {JOIN_SECONDS} s\nFix: let the nodes reach "
                f"each other, and {job.master_addr} on ports {job.master_port} and "
                f"{job.agent_port}; or give another --master-addr"
            )
        return None

    def _on_signal(self, *_: object) -> None:
        self._signalled = True


def report(job: Job, state: Report) -> None:
    stamped = replace(state, run_id=job.run_id)
    FolderStore(Path(job.results)).write(state_name(job.node), stamped.encode())


def _failed(message: str, *, echo: bool = False) -> Report:
    return Report("failed", time.time(), Failure(message, time.time(), echo=echo))
