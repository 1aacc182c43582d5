"""Starts the agent under a scheduler: python -m imagenet18.agent.batch RANK HOST ADDRESS PORT

It reads a job from standard input, and does what a launcher does elsewhere. It fills a folder on
the node's own disk, and learns from the results how the job's earlier attempts ended. Node 0
publishes its ADDRESS and a free port from PORT up there, for the others to join. The exit status
tells the scheduler whether to start the job again.
"""

import json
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

from imagenet18 import bundle
from imagenet18.agent import peers, prepare, results
from imagenet18.agent.supervisor import Supervisor, did_not_start
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import job as names
from imagenet18.formats.attempts import (
    Attempt,
    attempts_of_job,
    final_statuses,
    should_restart,
    with_outcome,
)
from imagenet18.formats.job import FAILURE_STATUS, INCOMPLETE_STATUS, RESTART_STATUS, Job
from imagenet18.formats.states import NodeStatus, State
from imagenet18.parallel import in_background
from imagenet18.store import open_store
from imagenet18.store.base import Store
from imagenet18.store.results import read_statuses

_PAUSE_SECONDS = 0.5
_UPLOADS = (names.CODE_FILE, names.INITIAL_WEIGHTS, names.PACKAGES_LINK, names.PIP_LINK)


class _Exit(BaseException):
    """Ends the agent with a status, and a line for the scheduler's own log."""


def run(job: Job, origin: Path) -> NoReturn:
    """`origin` is the folder that the scheduler started this process in."""
    job = _fill_folder(_for_this_node(job, origin), origin)
    store = open_store(job.upload_to or job.results, region=job.region)
    job, listener, earlier = _join(job, store) if job.node else _lead(job, store)
    results.download_inherited(job)
    agent = Supervisor(job, listener, earlier)
    agent.preparation = in_background(lambda: _prepare(job))
    agent.run()
    _exit_if_over(job, store, agent.attempts)
    raise _Exit(RESTART_STATUS, f"To be restarted: {agent.attempts[-1].error}")


def _for_this_node(job: Job, origin: Path) -> Job:
    values = {name: os.environ.get(name, "") for name in job.secret_names}
    if unset := [name for name, value in values.items() if not value]:
        raise Error(f"--secret {unset[0]} did not reach the job", "let it export its variables")
    job = replace(prepare.with_inherited_path(job), secrets=values, workdir="installed")
    signing_key = os.environ.pop(names.SIGNING_KEY_VARIABLE, "")  # the workers do not need it
    if job.compile_cache:
        job = replace(job, compile_cache=replace(job.compile_cache, secret=signing_key))
    if job.shared_folder:
        shared = origin / job.shared_folder
        job = replace(job, shared_folder=str(shared), pack={} if job.node else job.pack)
        if job.data:  # node 0 downloads for all
            data = replace(job.data, source=None) if job.node else job.data
            link, cache = str(shared / names.DATA_LINK), str(shared / data.cache)
            job = replace(job, data=replace(data, link=link, cache=cache))
    return job


def _fill_folder(job: Job, origin: Path) -> Job:
    """Links what was uploaded. Returns the job, less what the launcher has installed."""
    _set_environment(job)
    Path(job.workdir).mkdir()
    for folder in bundle.FOLDERS:
        Path(folder.name).symlink_to(folder)
    shared = Path(job.shared_folder or "")
    for name in _UPLOADS:
        places = [folder / name for folder in (origin, shared) if (folder / name).exists()]
        if places:
            Path(name).symlink_to(places[0])
    for name in (job.results, names.CACHE_LINK):
        (shared / name).mkdir(parents=True, exist_ok=True)
    if Path(names.PACKAGES_LINK).exists():
        job = replace(job, packages=[])
    else:
        prepare.install_packages(job, prepare.store_packages(job))  # at once, to reach the store
    prepare.unpack(job, shared)
    if job.shared_folder:
        code = [names.CODE_FOLDER] if job.has_code else []
        for name in (job.results, names.CACHE_LINK, names.DATA_LINK, *code):
            Path(name).symlink_to(shared / name)
    return replace(job, pip=[]) if Path(names.PIP_LINK).exists() else job


def _set_environment(job: Job) -> None:
    """Gives the agent's own commands our packages, and `--env` for proxies and endpoints."""
    paths = [str(Path(link).absolute()) for link in (names.PIP_LINK, names.PACKAGES_LINK)]
    sys.path.append(paths[-1])
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(job.env | {"PYTHONPATH": os.pathsep.join([*paths, *inherited])})
    cores = int(os.environ.get(names.CORES_VARIABLE) or len(os.sched_getaffinity(0)))
    threads = 1 if job.on_gpu else max(1, cores // job.processes)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _prepare(job: Job) -> None:
    try:
        prepare.prepare(job)
        prepare.check(job)
        prepare.make_data_readable(job)
    except Error:
        time.sleep(1)  # if the scheduler's SIGTERM ended the step, the agent acts on that first
        raise


def _lead(job: Job, store: Store) -> tuple[Job, socket.socket, list[Attempt]]:
    """Begins the job's next attempt, and publishes where."""
    earlier = _ended_attempts(job, read_statuses(store, job.machines))
    _exit_if_over(job, store, earlier)
    job, listener = peers.listen(replace(job, token=secrets.token_hex(16)))
    rendezvous = [job.master_addr, job.master_port, job.token]
    store.write(_rendezvous_name(job), json.dumps(rendezvous).encode())
    return job, listener, earlier


def _join(job: Job, store: Store) -> tuple[Job, None, list[Attempt]]:
    """Waits for an attempt that this node has had no part in, and whose node 0 is alive."""
    seconds, before = job.start_seconds or 0, None
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        statuses = _of_last_attempt(job, read_statuses(store, job.machines))
        leader, is_live = statuses[0], any(each and not each.final for each in statuses)
        _exit_if_over(job, store, _ended_attempts(job, statuses) if leader and not is_live else [])
        has_moved = leader and before and leader.attempt == before.attempt and leader != before
        if leader and has_moved and not leader.final and not statuses[job.node]:
            address, port, token = json.loads(store.read(_rendezvous_name(job)))
            job = replace(job, master_addr=address, master_port=port, token=token)
            return job, None, attempts_of_job(statuses, job.first_attempt)[:-1]
        before = leader
        time.sleep(_PAUSE_SECONDS)
    raise _Exit(INCOMPLETE_STATUS, did_not_start("node 0", seconds).message)


def _of_last_attempt(job: Job, statuses: list[NodeStatus | None]) -> list[NodeStatus | None]:
    last = max([job.first_attempt, *(each.attempt for each in statuses if each)])
    return [each if each and each.attempt == last else None for each in statuses]


def _ended_attempts(job: Job, statuses: list[NodeStatus | None]) -> list[Attempt]:
    """Returns the job's attempts so far. A node that did not end the last one was lost."""
    attempts = attempts_of_job(statuses, job.first_attempt)
    if attempts:
        outcomes = final_statuses(_of_last_attempt(job, statuses), time.time())
        attempts[-1] = with_outcome(attempts[-1], outcomes)
    return attempts


def _exit_if_over(job: Job, store: Store, attempts: list[Attempt]) -> None:
    if store.has(job.stop_file):
        raise _Exit(0, "The run was stopped")
    if attempts and not should_restart(attempts, job.max_restarts):
        last = attempts[-1]
        outcome = f"The run {last.state}" + (f": {last.error}" if last.error else "")
        raise _Exit(0 if last.state == State.SUCCEEDED else FAILURE_STATUS, outcome)


def _rendezvous_name(job: Job) -> str:
    return f".rendezvous-{job.first_attempt}.json"


def _on_sigterm(*_: object) -> NoReturn:
    raise _Exit(RESTART_STATUS, "To be restarted: the agent got SIGTERM")


def main(rank: str, host: str, address: str, port: str) -> NoReturn:
    output, origin = os.dup(2), Path.cwd()  # standard error will become the node's log
    with tempfile.TemporaryDirectory(prefix="imagenet18-", ignore_cleanup_errors=True) as folder:
        try:
            signal.signal(signal.SIGTERM, _on_sigterm)
            # A pod's start-up code blocks SIGTERM until there is a handler.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            job = Job.decode(sys.stdin.buffer.read())
            if job.master_addr == names.MASTER_PLACEHOLDER:
                job = replace(job, master_addr=address)
            os.chdir(folder)
            run(replace(job, node=int(rank), host=host, master_port=int(port)), origin)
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
