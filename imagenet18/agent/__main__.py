"""The agent's commands, which are run in a node's folder.

start   reads a job from standard input, detaches, and answers in JSON
probe   if the agent has died or hangs, ends what it left and records the node as lost
kill    ends the agent and its workers at once
hold    keeps a rented node for a few more minutes, for a restart
fetch   copies the job's data from S3
"""

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.agent import delivery, peers, publisher, tenancy
from imagenet18.agent.supervisor import Supervisor, report
from imagenet18.agent.workers import kill_leftovers
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import Job, Report, log_name, state_name, task_name

JOB_FILE = Path("job.json")
LOCK_FILE = Path("agent.lock")
_HUNG_SECONDS = 60


def start(job: Job) -> dict[str, Any]:
    earlier = _last_report(job)
    if earlier and earlier.run_id != job.run_id:
        return {"refused": f"{job.results} holds another run's results"}
    if earlier and earlier.attempt == job.attempt:
        return {"started": True}  # the first answer was lost on its way
    _kill_all()  # whatever is left of an earlier attempt
    try:
        listener = peers.listen(job) if job.node == 0 else None
    except OSError:
        return {"free_port": _next_free_port(job)}

    if job.rental and job.attempt > 1:
        publisher.restore(job, tenancy.vault(job.rental))
    atomic_write(JOB_FILE, job.encode(), mode=0o600)
    atomic_write(Path(job.results, task_name(job.node)), os.fsencode(job.script), mode=0o777)
    ready_to_read, ready_to_write = os.pipe()
    if os.fork():
        os.close(ready_to_write)
        return {"started": bool(os.read(ready_to_read, 1))}

    locks.hold(LOCK_FILE)
    report(job, Report("preparing", time.time()))
    _detach(Path(job.results, log_name(job.node)))
    os.write(ready_to_write, b"!")
    Supervisor(job, peers.Peers(job, listener)).run()
    os._exit(0)


def probe(job: Job) -> None:
    alive = locks.holder(LOCK_FILE)
    last = _last_report(job)
    if last and last.final:
        return
    if alive:
        if not last or time.time() - last.time < _HUNG_SECONDS:
            return
        time.sleep(3)  # the whole machine may just have woken from sleep
        if _last_report(job) != last:
            return
    _kill_all()
    why = "its agent hung" if alive else "its agent was killed, or the machine restarted"
    report(job, Report.lost(why, last.time if last else time.time()))


def kill(job: Job) -> None:
    _kill_all()
    if not ((last := _last_report(job)) and last.final):
        report(job, Report("stopped", time.time()))


def hold(job: Job) -> None:
    if job.rental:
        _kill_all()  # or it might shorten the lease again on its way out
        tenancy.set_lease(job.rental, tenancy.LEASE_SECONDS)


def fetch(job: Job) -> None:
    try:
        if job.delivery and job.delivery.source:
            delivery.fetch(job, job.delivery, job.delivery.source)
    except (Error, OSError) as error:
        print(error)
        sys.exit(1)


def _kill_all() -> None:
    while agent := locks.holder(LOCK_FILE):
        with suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL)
        time.sleep(0.01)
    kill_leftovers()


def _last_report(job: Job) -> Report | None:
    path = Path(job.results, state_name(job.node))
    return Report.decode(path.read_bytes()) if path.exists() else None


def _next_free_port(job: Job) -> int:
    for port in range(job.master_port + 2, job.master_port + 1000, 2):
        with suppress(OSError), peers.listen(replace(job, master_port=port)):
            return port
    sys.exit(f"no two neighbouring ports are free from {job.master_port} up")


def _detach(log: Path) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # Loaders and rings open many files and EFA pins memory, but a login's soft limits are low.
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        for soft in (hard, 65536, 8192):  # macOS allows less than it says
            with suppress(ValueError, OSError):
                resource.setrlimit(limit, (soft, hard))
                break


if __name__ == "__main__":
    commands = {"probe": probe, "kill": kill, "hold": hold, "fetch": fetch}
    if sys.argv[1:] == ["start"]:
        print(json.dumps(start(Job.decode(sys.stdin.buffer.read()))))
    elif len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    elif JOB_FILE.exists():
        commands[sys.argv[1]](Job.decode(JOB_FILE.read_bytes()))
