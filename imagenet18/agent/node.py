"""Prepares this node's folder and this process for an attempt, and ends an earlier one."""

import os
import resource
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent import outputs, peers, uploader
from imagenet18.agent.supervisor import write_status
from imagenet18.agent.workers import kill_leftovers, write_task
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import NodeJob
from imagenet18.formats.states import NodeStatus, State
from imagenet18.store import open_store

JOB_FILE, LOCK_FILE = Path(names.JOB_FILE), Path(names.AGENT_LOCK)


def set_up(job: NodeJob) -> tuple[NodeJob, socket.socket | None]:
    """Saves the job, and downloads what it continues from. Node 0 also chooses the ports."""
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


def take_over(job: NodeJob) -> None:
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


def kill_all(job: NodeJob) -> None:
    while agent := locks.holder(LOCK_FILE):
        with suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL)
        time.sleep(0.01)
    kill_leftovers()
    outputs.scan(job)
