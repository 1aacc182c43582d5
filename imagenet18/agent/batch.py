"""The agent under a scheduler: python -m imagenet18.agent.batch RANK HOST ADDRESS PORT

It reads a BatchJob from standard input, and stays in the foreground. Node 0 numbers each attempt
and publishes it among the results, with its ADDRESS and a free port from PORT up. When an attempt
has ended on all nodes, each decides alike: to try again in place after a crash, to ask the
scheduler for a restart, or to end.
"""

import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from imagenet18.agent import outputs
from imagenet18.agent.batch_node import fill_folder
from imagenet18.agent.node import set_up, take_over
from imagenet18.agent.peers import SILENCE_SECONDS, Peers
from imagenet18.agent.steps import SetupSteps, Step
from imagenet18.agent.supervisor import Supervisor, did_not_start
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.attempts import Attempt, final_statuses, should_restart, with_outcome
from imagenet18.formats.batch import (
    FAILURE_STATUS,
    INCOMPLETE_STATUS,
    RESTART_STATUS,
    AttemptLog,
    BatchJob,
)
from imagenet18.formats.job import MASTER_PLACEHOLDER, NodeJob
from imagenet18.formats.states import NodeStatus, State
from imagenet18.store import open_store
from imagenet18.store.statuses import read_attempt_log, read_statuses

_PAUSE_SECONDS = 0.5
_DISCONNECTED_SECONDS = 5  # of silence, from a node whose connection has closed too


class BatchAgent:
    def __init__(self, batch: BatchJob, rank: int, host: str, address: str, port: int) -> None:
        self._batch, self._rank, self._host, self._master = batch, rank, host, (address, port)
        job = batch.job
        self._first = job.first_attempt
        self._store = open_store(job.upload_to or job.results, region=job.region)
        self._deadline = time.time() + batch.time_limit if batch.time_limit else None

    def run(self, steps: list[Step]) -> NoReturn:
        """Runs attempts in this allocation, until the job must end or be requeued."""
        setup = None
        while True:
            job, listener, attempts = self._join() if self._rank else self._begin()
            setup = setup or SetupSteps(steps, job.secrets.values())
            supervisor = Supervisor(job, peers := Peers(job, listener), setup)
            supervisor.run()
            if not (statuses := self._await_outcomes(job, lost=peers.heard.get("lost"))):
                self._exit_if_signalled(supervisor)
                continue
            attempts[-1] = with_outcome(attempts[-1], statuses)
            self._exit_if_over(attempts)
            if attempts[-1].state != State.FAILED:
                raise _Exit(RESTART_STATUS, f"To be restarted: {attempts[-1].error}")
            self._exit_if_signalled(supervisor)

    def _begin(self) -> tuple[NodeJob, socket.socket | None, list[Attempt]]:
        """Records how the last attempt ended, and publishes the next."""
        if attempts := (log := read_attempt_log(self._store, self._first)).attempts:
            statuses = self._statuses(self._last_attempt(log))
            attempts[-1] = with_outcome(attempts[-1], final_statuses(statuses, time.time()))
        self._exit_if_over(attempts)
        started = attempts[-1].ended if attempts else None  # its time in the queue counts
        machines = self._batch.job.machines
        attempts.append(Attempt(started or time.time(), machines, restart=len(attempts)))
        job = self._job(len(attempts), secrets.token_hex(16), *self._master)
        if job.script and job.shares_results:
            outputs.scan_all(job)
        job, listener = set_up(replace(job, join_seconds=self._batch.start_seconds))
        log = AttemptLog(attempts, job.master_addr, job.master_port, job.token)
        self._store.write(AttemptLog.file_name(self._first), log.encode())
        take_over(job)
        return job, listener, attempts

    def _join(self) -> tuple[NodeJob, None, list[Attempt]]:
        """Waits for an attempt that this node has had no part in, and whose node 0 is alive."""
        give_up, earlier = time.monotonic() + self._batch.start_seconds, None
        while time.monotonic() < give_up:
            self._exit_if_over([])
            log = read_attempt_log(self._store, self._first)
            statuses = self._statuses(self._last_attempt(log))
            if log.attempts and (master := statuses[0]):
                if master.final and not any(each and not each.final for each in statuses):
                    last = with_outcome(log.attempts[-1], final_statuses(statuses, time.time()))
                    self._exit_if_over([*log.attempts[:-1], last])
                alive = earlier and earlier.attempt == master.attempt and earlier != master
                if alive and not master.final and not statuses[self._rank]:
                    job, _ = set_up(self._job(len(log.attempts), log.token, log.address, log.port))
                    take_over(job)
                    return job, None, log.attempts
                earlier = master
            time.sleep(_PAUSE_SECONDS)
        raise _Exit(INCOMPLETE_STATUS, did_not_start("node 0", self._batch.start_seconds).message)

    def _job(self, count: int, token: str, address: str, port: int) -> NodeJob:
        job = self._batch.node_job(self._rank, self._first + count - 1)
        address = address if job.master_addr == MASTER_PLACEHOLDER else job.master_addr
        job = replace(job, token=token, host=self._host, deadline=self._deadline)
        return job.with_master(address, port)

    def _await_outcomes(self, job: NodeJob, lost: int | None) -> list[NodeStatus] | None:
        """Waits until every node has ended or is silent. None means that node 0 has restarted."""
        last, moved = None, time.monotonic()
        while True:
            statuses = self._statuses(job.attempt)
            if self._last_attempt(read_attempt_log(self._store, self._first)) > job.attempt:
                return None
            live = {node: each for node, each in enumerate(statuses) if each and not each.final}
            if live != last:
                last, moved = live, time.monotonic()
            patience = _DISCONNECTED_SECONDS if live.keys() == {lost} else SILENCE_SECONDS
            if not live or time.monotonic() - moved > patience:
                return final_statuses(statuses, time.time())
            time.sleep(_PAUSE_SECONDS)

    def _last_attempt(self, log: AttemptLog) -> int:
        return self._first + len(log.attempts) - 1

    def _statuses(self, attempt: int) -> list[NodeStatus | None]:
        return read_statuses(self._store, self._batch.job.machines, attempt)

    def _exit_if_over(self, attempts: list[Attempt]) -> None:
        if self._store.has(self._batch.job.stop_file):
            raise _Exit(0, "The run was stopped")
        if attempts and not should_restart(attempts, self._batch.max_restarts):
            last = attempts[-1]
            outcome = f"The run {last.state}" + (f": {last.error}" if last.error else "")
            raise _Exit(0 if last.state == State.SUCCEEDED else FAILURE_STATUS, outcome)

    def _exit_if_signalled(self, supervisor: Supervisor) -> None:
        signal.signal(signal.SIGTERM, _on_sigterm)
        if supervisor.signalled.is_set():
            _on_sigterm()


class _Exit(BaseException):
    """Ends the agent with a status, and a line for the scheduler's own log."""


def _on_sigterm(*_: object) -> NoReturn:
    raise _Exit(RESTART_STATUS, "To be restarted: the agent got SIGTERM")


def main(rank: str, host: str, address: str, port: str) -> NoReturn:
    output, origin = os.dup(2), Path.cwd()  # standard error will become the node's log
    with tempfile.TemporaryDirectory(prefix="imagenet18-", ignore_cleanup_errors=True) as folder:
        try:
            signal.signal(signal.SIGTERM, _on_sigterm)
            # A pod's start-up code blocks SIGTERM until there is a handler.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            batch = BatchJob.decode(sys.stdin.buffer.read())
            os.chdir(folder)
            batch, steps = fill_folder(batch, origin, int(rank))
            BatchAgent(batch, int(rank), host, address, int(port)).run(steps)
        except _Exit as ending:
            status, message = ending.args
        except (Error, OSError) as error:
            status = RESTART_STATUS if isinstance(error, UnreachableError) else FAILURE_STATUS
            message = f"Error on node {rank}: {error}"
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(output, f"{message}\n".encode(errors="replace"))
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
