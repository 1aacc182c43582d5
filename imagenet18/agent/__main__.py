"""The agent's commands, which the launcher runs in a node's folder.

start   reads a job from standard input, detaches, and answers in JSON
probe   if the agent has died, ends what it left and records the node as lost
"""

import json
import os
import resource
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.agent import peers
from imagenet18.agent.supervisor import Supervisor, report
from imagenet18.agent.workers import kill_leftovers
from imagenet18.formats import locks
from imagenet18.formats.files import write_whole
from imagenet18.formats.job import Job, Report, log_name, state_name, task_name

JOB_FILE = Path("job.json")
LOCK_FILE = Path("agent.lock")


def start(job: Job) -> dict[str, Any]:
    earlier = _last_report(job)
    if earlier and earlier.run_id != job.run_id:
        return {"refused": f"{job.results} holds another run's results"}
    if earlier:
        return {"started": True}  # the first answer was lost on its way
    try:
        listener = peers.listen(job) if job.node == 0 else None
    except OSError:
        return {"free_port": _next_free_port(job)}

    write_whole(JOB_FILE, job.encode(), mode=0o600)
    write_whole(Path(job.results, task_name(job.node)), os.fsencode(job.script), mode=0o777)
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
    if locks.holder(LOCK_FILE):
        return
    kill_leftovers()
    last = _last_report(job)
    if not (last and last.final):
        when = last.time if last else time.time()
        report(job, Report.lost("its agent was killed, or the machine restarted", when))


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
    # Loaders and rings open many files, and a login shell's soft limit is often 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


if __name__ == "__main__":
    if sys.argv[1:] == ["start"]:
        print(json.dumps(start(Job.decode(sys.stdin.buffer.read()))))
    elif sys.argv[1:] == ["probe"]:
        probe(Job.decode(JOB_FILE.read_bytes()))
    else:
        sys.exit(__doc__)
