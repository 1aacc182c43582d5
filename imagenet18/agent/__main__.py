"""The agent's commands, which a launcher runs in a node's folder. Each answers in JSON.

With a job on standard input:
  prepare   unpacks the code, and installs what is missing
  check     tests the node's packages, GPUs and data
  prefetch  begins to copy the data and the compile cache, and checks the stores
  start     detaches, and runs the job
With the job that was started there:
  download  copies the data from its store
  probe     if the agent has died or hangs, ends what it left and records the node as lost
  kill      ends the agent, and all that it and its workers began

A scheduler runs `python -m imagenet18.agent.batch` instead.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.agent import compile_cache, downloader, peers, prepare, processes, results
from imagenet18.agent.supervisor import Supervisor
from imagenet18.agent.workers import kill_leftovers
from imagenet18.errors import Error, UsageError
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import Job
from imagenet18.formats.states import NodeStatus
from imagenet18.polling import poll

_JOB_FILE, _LOCK_FILE = Path(names.JOB_FILE), Path(names.AGENT_LOCK)
_HUNG_SECONDS = 60
_KILL_SECONDS = 20


def prefetch(job: Job) -> None:
    downloader.cancel_prefetch()
    if job.data and job.data.source:
        _detached(lambda: locks.hold(Path(names.PREFETCH_LOCK)), lambda _: downloader.download(job))
    if cache := job.compile_cache:  # so that the agent finds it there, and need not wait
        _detached(lambda: None, lambda _: compile_cache.restore(cache, job.region))
    prepare.check_stores(job)


def start(job: Job) -> int:
    """Returns the rendezvous port, which node 0 chooses."""
    earlier = _last_status(job.results, job.node)
    if earlier and earlier.run_id == job.run_id and earlier.attempt >= job.first_attempt:
        return Job.decode(_JOB_FILE.read_bytes()).master_port  # a repeat, whose answer was lost
    if job.deadline and job.sent and not job.rental:  # whose guard goes by this machine's clock
        job = replace(job, deadline=job.deadline + time.time() - job.sent)
    _claim_results(job, earlier)
    _kill_job()
    job, listener = peers.listen(job) if job.node == 0 else (job, None)
    if job.first_attempt > 1 or job.needs_weights:
        results.download_inherited(job)
    _detached(lambda: Supervisor(job, listener, []), Supervisor.run)
    return job.master_port


def probe() -> None:
    job = json.loads(_JOB_FILE.read_bytes())  # of any release
    alive, last = locks.holder(_LOCK_FILE), _last_status(job["results"], job["node"])
    if not last or last.final:
        return
    if alive:
        if time.time() - last.time < _HUNG_SECONDS:
            return
        time.sleep(3)  # the whole machine may just have woken from sleep
    if _last_status(job["results"], job["node"]) != last:
        return
    _kill_job()
    why = "its agent hung" if alive else "its agent was killed, or the machine restarted"
    lost = NodeStatus.lost(why, last.time)
    status = replace(last, state=lost.state, failure=lost.failure)
    atomic_write(Path(job["results"], names.state_name(job["node"])), status.encode())


def kill() -> None:
    downloader.cancel_prefetch()
    _kill_job()


def _kill_job() -> None:
    # The workers go first, while their parents still tell whose each process is.
    locks.signal_holder(_LOCK_FILE, signal.SIGSTOP)
    processes.kill_marked()
    for _ in poll(_KILL_SECONDS, longest_pause=0.2, pause=0.01):
        locks.signal_holder(_LOCK_FILE, signal.SIGKILL)
        if not locks.holder(_LOCK_FILE):
            break
    else:
        raise Error("its agent does not end, or runs on another host that shares this folder")
    if not kill_leftovers():
        raise Error("some of its processes do not end, even after SIGKILL")


def _claim_results(job: Job, earlier: NodeStatus | None) -> None:
    """Makes the results' folder, unless the job would replace another's files there."""
    folder, fix = Path(job.results), "give another --logdir"
    kind = Error if job.node else UsageError  # before node 0, nothing has started
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise kind(f"{folder} cannot be made: {error.strerror}", fix) from error
    if earlier and earlier.run_id != job.run_id:
        raise kind(f"{folder} holds another run's results", fix)
    taken = [path.name for glob in job.protected for path in folder.glob(glob)]
    if taken and job.node == 0:
        raise kind(f"{folder} holds {taken[0]}, which this run would replace", fix)


def _detached(begin: Callable[[], Any], work: Callable[[Any], object]) -> None:
    """Forks a process in a session of its own. Returns once that has begun, or raises its error."""
    readable, writable = os.pipe()
    if os.fork():
        os.close(writable)
        answer = os.read(readable, 1 << 16)
        if answer != b"!":
            raise Error(f"its agent did not start: {answer.decode() or 'it died'}")
        return
    try:
        os.setsid()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        try:
            begun = begin()
        except Exception as error:
            os.write(writable, str(error).encode(errors="replace"))
            raise
        os.write(writable, b"!")
        work(begun)
    except Exception:
        sys.excepthook(*sys.exc_info())  # to the node's log, once there is one
    finally:
        os._exit(0)


def _last_status(folder: str, node: int) -> NodeStatus | None:
    path = Path(folder, names.state_name(node))
    return NodeStatus.decode(path.read_bytes()) if path.is_file() else None


def main(name: str) -> int:
    with_a_job: dict[str, Callable[[Job], object]] = {
        "prepare": prepare.prepare,
        "check": lambda job: prepare.check(prepare.with_inherited_path(job)),
        "prefetch": prefetch,
        "start": start,
    }
    with_the_last: dict[str, Callable[[], None]] = {
        "download": lambda: downloader.finish_download(Job.decode(_JOB_FILE.read_bytes())),
        "probe": probe,
        "kill": kill,
    }
    try:
        if name in with_a_job:
            print(json.dumps({"answer": with_a_job[name](Job.decode(sys.stdin.buffer.read()))}))
        else:
            with_the_last[name]()
    except (Error, OSError) as cause:
        error = cause if isinstance(cause, Error) else Error(str(cause))
        print(json.dumps({"problem": error.problem, "fix": error.fix}))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
