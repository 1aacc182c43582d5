"""Starts torch's launcher on this node, and watches its workers.

The launcher puts each worker in a process group of its own, leaves them running if it is killed,
and can take 30 s to report a death. So each worker holds a lock and writes its outcome in a
folder, and the agent watches that folder.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent import efa, processes, redaction
from imagenet18.agent import rank as script_rank
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import Job, command
from imagenet18.formats.states import Failure, Heartbeat, NodeStatus, State, root_cause
from imagenet18.signals import die_with_parent
from imagenet18.text import describe_exit, shell_command

FOLDER = Path(names.WORKERS_FOLDER)
# At start-up and at a change of phase, the stall timeout is multiplied, and has a floor.
_WARM_UP_FACTOR, _LEAST_WARM_UP_SECONDS = 4, 120
_FULL_DISK_BYTES = 1 << 20
_PATH_VARIABLES = ("PYTHONPATH", "IMAGENET18_RESULTS", "IMAGENET18_DATA")
# Otherwise every log would open with nine lines about the plan's choice of launcher.
_QUIET = {"PYTHONWARNINGS": "ignore:The module torch.distributed.launch is deprecated"}
_WATCHDOG_ABORT = (
    r"\[rank{rank}\]:.*?(?:watchdog thread terminated with exception: "
    r"|(?=Watchdog caught collective operation timeout))(.+)"
)


def write_task(job: Job, attempt: int) -> None:
    """Saves the node's command as a shell script that replays it from any folder."""
    folder = _task_folder(job)
    _, env, argv = command(job, job.node, attempt)
    env |= efa.prepare(os.environ | env, folder)  # a task has these too, so that a replay does
    for name in env.keys() & _PATH_VARIABLES if job.script else ():  # it may change folder
        paths = env[name].split(os.pathsep) if name == "PYTHONPATH" else [env[name]]
        env[name] = os.pathsep.join(os.path.normpath(folder / Path(p).expanduser()) for p in paths)
    text = (
        f"#!/bin/sh\ncd {shlex.quote(str(folder))} || exit\nexec env {shell_command(env, argv)}\n"
    )
    atomic_write(Path(job.results, names.task_name(job.node)), os.fsencode(text), mode=0o777)


def with_usable_launcher(job: Job) -> Job:
    """Falls back on torch.distributed.run, if the workers' torch has no other launcher."""
    torch = efa.find_torch(command(job, job.node, 1).env, _task_folder(job))
    lacks_it = torch and not (torch / f"distributed/{job.launcher}.py").exists()
    return replace(job, launcher="run") if lacks_it else job


def _task_folder(job: Job) -> Path:
    return Path.cwd() / (names.CODE_FOLDER if job.script else "")


class Workers:
    def __init__(self, job: Job, attempt: int, at_barrier: bool = False) -> None:
        """With `at_barrier`, the trainer imports its modules, and then waits for `lift_barrier`."""
        self._log = Path(job.results, names.log_name(job.node))
        self._log_start = self._log.stat().st_size
        self._asked_to_stop: set[int] = set()
        self._last_ticks: dict[int, int] = {}
        self._moved = time.monotonic()
        FOLDER.mkdir(exist_ok=True)
        for leftover in FOLDER.iterdir():
            leftover.unlink()
        if at_barrier:
            (FOLDER / names.BARRIER_FILE).touch()
        env = _QUIET | os.environ | redaction.environment(job.secrets) | processes.mark()
        env[names.WORKERS_FOLDER_VARIABLE] = str(FOLDER)
        if job.script and job.shared_folder:  # code/ may be a link, and /tmp may be noexec
            env |= script_rank.install(Path(job.results, f".python-{job.node}"), Path.cwd())
        elif job.script:  # by a relative path, since a local run's folder may be moved
            env |= script_rank.install(FOLDER / "python", Path(".."))
        write_task(with_usable_launcher(job), attempt)  # only now: `--pip` may bring another torch
        task = Path(job.results, names.task_name(job.node))
        self._launcher = subprocess.Popen(
            ["sh", "-c", f'export {names.LAUNCHER_PID_VARIABLE}=$$; exec sh "$0"', task],
            env=env,
            stdout=subprocess.PIPE if job.secrets else None,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_before_launcher if sys.platform == "linux" else None,
        )
        self._redactor = None
        if job.secrets:
            arguments = self._launcher.stdout, 1, list(job.secrets.values())
            self._redactor = threading.Thread(target=redaction.copy_redacted, args=arguments)
            self._redactor.start()

    def lift_barrier(self) -> None:
        (FOLDER / names.BARRIER_FILE).unlink(missing_ok=True)
        self.reset_stall_timer()

    def ask_to_stop(self) -> None:
        """Sends SIGTERM once to each worker. A repeat reaches those that have started since."""
        for pid in set(_alive().values()) - self._asked_to_stop:
            self._asked_to_stop.add(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def outcome(self) -> NodeStatus | None:
        """Returns None while the workers are running and none has failed."""
        # In this order, a process that is seen dead has already written all it ever will.
        status = self._launcher.poll()
        gone = {int(lock.stem) for lock in FOLDER.glob("*.lock")} - _alive().keys()
        ended = {int(f.stem): NodeStatus.decode(f.read_bytes()) for f in FOLDER.glob("*.json")}

        failures = [each.failure for each in ended.values() if each.failure]
        silent = gone - ended.keys()
        if silent and all(failure.secondary for failure in failures):
            failures += self._silent_deaths(silent)
        if not failures and status is not None and (status != 0 or not ended):
            failures.append(self._launcher_failure(status))
        if failures:
            return NodeStatus(State.FAILED, time.time(), self._root_cause(failures))
        if status is None:
            return None
        stopped = any(each.state == State.STOPPED for each in ended.values())
        note = next((each.note for each in ended.values() if each.note), "")
        return NodeStatus(State.STOPPED if stopped else State.SUCCEEDED, time.time(), note=note)

    def is_stalled(self, timeout: float) -> bool:
        """True once no worker here has sent a new heartbeat for as long as its stage allows."""
        beats = _heartbeats()
        ticks = {rank: beat.tick for rank, beat in beats.items()}
        if ticks != self._last_ticks:
            self._last_ticks = ticks
            self.reset_stall_timer()
        if not beats or any(beat.warming_up for beat in beats.values()):
            timeout = max(_WARM_UP_FACTOR * timeout, _LEAST_WARM_UP_SECONDS)
        return time.monotonic() - self._moved > timeout

    def reset_stall_timer(self) -> None:
        self._moved = time.monotonic()

    def explain_stall(self) -> Failure:
        """Puts every worker's stack in the log, and names the one furthest behind, if any."""
        alive, beats = _alive(), _heartbeats()
        message = f"no progress for {time.monotonic() - self._moved:.0f} s"
        for pid in alive.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        time.sleep(1)
        suspects = [Failure("no progress, and no worker to ask why", time.time(), tick=2**62)]
        for rank in sorted(alive.keys() & beats.keys()):
            stack = (FOLDER / f"{rank}.stack").read_text(errors="replace")
            print(f"Stack of rank {rank}:\n{stack or '(it does not answer)'}", flush=True)
            tick, doing = (beats[rank].tick, beats[rank].doing) if stack else (-1, "frozen")
            suspects.append(Failure(message, time.time(), rank, tick=tick, doing=doing))
        return self._root_cause(suspects)

    def kill(self) -> None:
        processes.kill_marked()  # first, while their parents still tell whose they are
        if self._launcher.poll() is None:
            processes.kill_group(self._launcher.pid)
            self._launcher.wait()
        kill_leftovers()
        if self._redactor:
            self._redactor.join(2)

    def _root_cause(self, failures: list[Failure]) -> Failure:
        cause, tied = root_cause(failures)
        step = max((beat.step for beat in _heartbeats().values()), default=0)
        return replace(cause, step=step, rank=None if tied else cause.rank)

    def _silent_deaths(self, ranks: set[int]) -> list[Failure]:
        """Explains the ranks that ended without writing an outcome."""
        log, now = self._log_tail(), time.time()
        aborts = [abort for rank in sorted(ranks) if (abort := watchdog_abort(log, rank, now))]
        unexplained = ranks - {abort.rank for abort in aborts}
        if not unexplained:
            return aborts
        with suppress(subprocess.TimeoutExpired):  # only the launcher learns which signal it was
            status = self._launcher.wait(1)
            if status < 0:
                return [*aborts, self._launcher_failure(status)]
        found = re.search(r"failed \(exitcode: (-?\d+)\)", self._log_tail())
        message = (
            f"it {describe_exit(int(found[1])) if found else 'ended'} without raising an error"
        )
        if shutil.disk_usage(FOLDER).free < _FULL_DISK_BYTES:
            message += ". The disk is full"
        elif not found or int(found[1]) == -signal.SIGKILL:
            message += ". If nobody killed it, the machine may have run out of memory"
        return [*aborts, Failure(message, now, min(unexplained))]

    def _launcher_failure(self, status: int) -> Failure:
        lines = self._log_tail().strip().splitlines()[-6:] if status >= 0 else []
        return Failure("\n".join([f"the launcher {describe_exit(status)}", *lines]), time.time())

    def _log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 65536))
            return log.read().decode(errors="replace")


def _before_launcher() -> None:
    die_with_parent()
    # Slurm signals every process, and torch's launcher would kill workers that are saving.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def watchdog_abort(log: str, rank: int, time: float) -> Failure | None:
    """Explains a rank that PyTorch's NCCL watchdog aborted, if the log shows that it did.

    The watchdog ends every rank that waits for a lost or hung one, so an abort is a secondary
    failure. The exception is a CUDA error, which is this rank's own.
    """
    found = re.search(_WATCHDOG_ABORT.format(rank=rank), log)
    if not found:
        return None
    cause = found[1].strip()[:300]
    return Failure(f"NCCL's watchdog ended it: {cause}", time, rank, "CUDA error" not in cause)


def kill_leftovers(timeout: float = 30) -> bool:
    """Ends every process that this node's workers began. Returns whether all are gone."""
    deadline = time.monotonic() + timeout
    while processes.kill_marked() + sum(map(processes.kill_holder, FOLDER.glob("*.lock"))):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _alive() -> dict[int, int]:
    holders = {int(lock.stem): locks.holder(lock) for lock in FOLDER.glob("*.lock")}
    return {rank: pid for rank, pid in holders.items() if pid}


def _heartbeats() -> dict[int, Heartbeat]:
    return {int(file.stem): Heartbeat.read(file) for file in FOLDER.glob("*.beat")}
