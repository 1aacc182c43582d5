"""The agent's commands, which are run in a node's folder.

prefetch  reads a job from standard input, begins to copy its inputs, and checks its stores
start     reads a job from standard input, detaches, and answers in JSON
probe     if the agent has died or hangs, ends what it left and records the node as lost
kill      ends the agent and its workers at once
clear     ends the agent, its workers and any prefetch, and leaves the node's status as it is
download  copies the job's data from its store

Under a scheduler the agent is `python -m imagenet18.agent.batch`.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from imagenet18.agent import compile_cache, downloader, peers, store_check
from imagenet18.agent.node import JOB_FILE, LOCK_FILE, kill_all, set_up, take_over
from imagenet18.agent.supervisor import Supervisor, write_status
from imagenet18.errors import Error
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.job import NodeJob
from imagenet18.formats.states import NodeStatus, State

_HUNG_SECONDS = 60


def prefetch(job: NodeJob) -> None:
    downloader.cancel_prefetch()
    if job.data and job.data.source:
        readable, writable = os.pipe()
        if not os.fork():
            try:
                _detach()
                locks.hold(downloader.PREFETCH_LOCK)
                os.close(writable)
                downloader.download(job)
            finally:
                os._exit(0)
        os.close(writable)
        os.read(readable, 1)
    if job.compile_cache and not os.fork():  # so that the agent finds it there, and need not wait
        try:
            _detach()
            compile_cache.restore(job.compile_cache, job.region)
        finally:
            os._exit(0)
    try:
        store_check.check_stores(job)
    except Error as error:
        sys.exit(error.problem)


def start(job: NodeJob) -> dict[str, Any]:
    """Returns the rendezvous port, or why the job is refused."""
    try:
        Path(job.results).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return {"refused": f"{job.results} cannot be made: {error.strerror}"}
    earlier = _last_status(job)
    if earlier and earlier.run_id != job.run_id:
        return {"refused": f"{job.results} holds another run's results"}
    if earlier and earlier.attempt == job.attempt:  # a repeated request, whose answer was lost
        return {"port": NodeJob.decode(JOB_FILE.read_bytes()).master_port}
    if taken := [path.name for glob in job.protected for path in Path(job.results).glob(glob)]:
        return {"refused": f"{job.results} holds {taken[0]}, which this run would replace"}
    if JOB_FILE.exists():
        kill_all(NodeJob.decode(JOB_FILE.read_bytes()))
    job, listener = set_up(job)
    readable, writable = os.pipe()
    if os.fork():
        os.close(writable)
        return {"port": job.master_port} if os.read(readable, 1) else {}
    os.setsid()
    take_over(job)
    os.write(writable, b"!")
    Supervisor(job, peers.Peers(job, listener)).run()
    os._exit(0)


def probe(job: NodeJob) -> None:
    alive = locks.holder(LOCK_FILE)
    last = _last_status(job)
    if last and last.final:
        return
    if alive:
        if not last or time.time() - last.time < _HUNG_SECONDS:
            return
        time.sleep(3)  # the whole machine may just have woken from sleep
        if _last_status(job) != last:
            return
    kill_all(job)
    why = "its agent hung" if alive else "its agent was killed, or the machine restarted"
    write_status(job, NodeStatus.lost(why, last.time if last else time.time()))


def kill(job: NodeJob) -> None:
    kill_all(job)
    if not ((last := _last_status(job)) and last.final):
        write_status(job, NodeStatus(State.STOPPED, time.time()))


def clear() -> None:
    downloader.cancel_prefetch()
    if JOB_FILE.exists():
        kill_all(NodeJob.decode(JOB_FILE.read_bytes()))


def download(job: NodeJob) -> None:
    try:
        downloader.finish_download(job)
    except (Error, OSError) as error:
        print(error)
        sys.exit(1)


def _detach() -> None:
    os.setsid()
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


def _last_status(job: NodeJob) -> NodeStatus | None:
    path = Path(job.results, names.state_name(job.node))
    return NodeStatus.decode(path.read_bytes()) if path.exists() else None


if __name__ == "__main__":
    commands = {"probe": probe, "kill": kill, "download": download}
    match sys.argv[1:]:
        case ["clear"]:
            clear()
        case ["prefetch"]:
            prefetch(NodeJob.decode(sys.stdin.buffer.read()))
        case ["start"]:
            print(json.dumps(start(NodeJob.decode(sys.stdin.buffer.read()))))
        case [name] if name in commands:
            if JOB_FILE.exists():
                commands[name](NodeJob.decode(JOB_FILE.read_bytes()))
        case _:
            sys.exit(__doc__)
