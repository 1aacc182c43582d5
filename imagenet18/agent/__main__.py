"""The agent's commands, which are run in a node's folder.

start     reads a job from standard input, detaches, and answers in JSON
run       the same in the foreground, for a scheduler; it first checks the node
probe     if the agent has died or hangs, ends what it left and records the node as lost
kill      ends the agent and its workers at once
hold      extends a rented node's lease, for a restart
download  copies the job's data from its store
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.agent import downloader, lease, outputs, peers, redaction, uploader
from imagenet18.agent.supervisor import JOIN_SECONDS, Supervisor, write_status
from imagenet18.agent.workers import kill_leftovers, write_task
from imagenet18.errors import Error
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import NodeJob
from imagenet18.formats.states import Failure, NodeStatus, State
from imagenet18.polling import poll
from imagenet18.store import open_store

JOB_FILE, LOCK_FILE = Path(names.JOB_FILE), Path(names.AGENT_LOCK)
_HUNG_SECONDS = 60


def start(job: NodeJob) -> dict[str, Any]:
    """Returns the rendezvous port, or why the job is refused."""
    earlier = _last_status(job)
    if earlier and earlier.run_id != job.run_id:
        return {"refused": f"{job.results} holds another run's results"}
    if earlier and earlier.attempt == job.attempt:  # a repeated request, whose answer was lost
        return {"port": NodeJob.decode(JOB_FILE.read_bytes()).master_port}
    if taken := [path.name for glob in job.protected for path in Path(job.results).glob(glob)]:
        return {"refused": f"{job.results} holds {taken[0]}, which this run would replace"}
    job, listener = _set_up(job)
    readable, writable = os.pipe()
    if os.fork():
        os.close(writable)
        return {"port": job.master_port} if os.read(readable, 1) else {}
    os.setsid()
    _take_over(job)
    os.write(writable, b"!")
    Supervisor(job, peers.Peers(job, listener)).run()
    os._exit(0)


def run(job: NodeJob) -> None:
    """Without a master's address, the nodes find node 0 through their shared results folder."""
    secrets = json.dumps(redaction.environment(job.secrets)).encode()
    check = subprocess.run(job.check or ["true"], input=secrets, capture_output=True)
    if check.returncode:
        said = redaction.redact(check.stdout or check.stderr, job.secrets.values())
        why = said.decode(errors="replace").strip()
        failure = Failure(f"its check failed: {why}", time.time(), non_retryable=True)
        write_status(job, NodeStatus(State.FAILED, time.time(), failure))
        sys.exit(why)
    master = Path(job.results, f".master-{job.attempt}")
    if job.master_addr == names.MASTER_PLACEHOLDER and job.node == 0:
        job = job.with_master(socket.gethostname(), job.master_port)
    elif job.master_addr == names.MASTER_PLACEHOLDER:
        if not any(master.exists() for _ in poll(JOIN_SECONDS)):
            sys.exit(f"node 0 did not write {master} within {JOIN_SECONDS} s")
        job = job.with_master(*json.loads(master.read_bytes()))
    job, listener = _set_up(job)
    if job.node == 0:
        atomic_write(master, json.dumps([job.master_addr, job.master_port]).encode())
    _take_over(job)
    os._exit(Supervisor(job, peers.Peers(job, listener)).run().state != State.SUCCEEDED)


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
    _kill_all(job)
    why = "its agent hung" if alive else "its agent was killed, or the machine restarted"
    write_status(job, NodeStatus.lost(why, last.time if last else time.time()))


def kill(job: NodeJob) -> None:
    _kill_all(job)
    if not ((last := _last_status(job)) and last.final):
        write_status(job, NodeStatus(State.STOPPED, time.time()))


def hold(job: NodeJob) -> None:
    _kill_all(job)  # or the agent might shorten the lease as it exits
    lease.extend(job, lease.RENEWAL_SECONDS)


def download(job: NodeJob) -> None:
    try:
        downloader.download(job)
    except (Error, OSError) as error:
        print(error)
        sys.exit(1)


def _set_up(job: NodeJob) -> tuple[NodeJob, socket.socket | None]:
    """Ends any earlier attempt, and saves the job. Node 0 also chooses the ports."""
    if JOB_FILE.exists():
        _kill_all(NodeJob.decode(JOB_FILE.read_bytes()))
    job, listener = peers.listen(job) if job.node == 0 else (job, None)
    if job.upload_to and job.attempt > 1:
        uploader.restore(job, job.upload_to)
    if (
        job.upload_to
        and job.needs_weights
        and not (weights := Path(names.INITIAL_WEIGHTS)).exists()
    ):
        open_store(job.upload_to, region=job.region).download(weights.name, weights)
    atomic_write(JOB_FILE, replace(job, secrets={}).encode(), mode=0o600)
    write_task(job)
    return job, listener


def _take_over(job: NodeJob) -> None:
    """Makes this process the node's agent, with its output in the node's log."""
    locks.hold(LOCK_FILE)
    write_status(job, NodeStatus(State.PREPARING, time.time()))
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


def _kill_all(job: NodeJob) -> None:
    while agent := locks.holder(LOCK_FILE):
        with suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL)
        time.sleep(0.01)
    kill_leftovers()
    outputs.scan(job)


def _last_status(job: NodeJob) -> NodeStatus | None:
    path = Path(job.results, names.state_name(job.node))
    return NodeStatus.decode(path.read_bytes()) if path.exists() else None


if __name__ == "__main__":
    commands = {"probe": probe, "kill": kill, "hold": hold, "download": download}
    match sys.argv[1:]:
        case ["start"]:
            print(json.dumps(start(NodeJob.decode(sys.stdin.buffer.read()))))
        case ["run"]:
            run(NodeJob.decode(sys.stdin.buffer.read()))
        case [name] if name in commands:
            if JOB_FILE.exists():
                commands[name](NodeJob.decode(JOB_FILE.read_bytes()))
        case _:
            sys.exit(__doc__)
