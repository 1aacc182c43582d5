"""The launcher and its workers on this node.

The launcher cannot be trusted with them: it puts each in a process group of its own, leaves them
running if it is killed, and can take 30 s to report a death. So each worker holds a lock and
leaves its outcome in a folder, and the agent watches that folder.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent.nccl_log import watchdog_abort
from imagenet18.formats import locks
from imagenet18.formats.heartbeat import Heartbeat
from imagenet18.formats.job import (
    BEHIND,
    LAUNCHER_PID_VARIABLE,
    WORKERS_FOLDER_VARIABLE,
    Failure,
    Report,
    root_cause,
)
from imagenet18.lifeline import die_with_parent

FOLDER = Path("workers")
_LAUNCHER_VERDICT_SECONDS = 1.0
# Otherwise every log would open with nine lines about a choice that the plan has made.
_QUIET = {"PYTHONWARNINGS": "ignore:The module torch.distributed.launch is deprecated"}


class Workers:
    def __init__(self, script: Path, log: Path) -> None:
        self._log = log
        self._log_start = log.stat().st_size
        self._asked_to_stop: set[int] = set()
        self._last_ticks: dict[int, int] = {}
        self._moved = time.monotonic()
        FOLDER.mkdir(exist_ok=True)
        for leftover in FOLDER.iterdir():
            leftover.unlink()
        self._launcher = subprocess.Popen(
            ["sh", "-c", f'export {LAUNCHER_PID_VARIABLE}=$$; exec sh "$0"', script],
            env=_QUIET | os.environ | {WORKERS_FOLDER_VARIABLE: str(FOLDER.resolve())},
            start_new_session=True,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )

    def ask_to_stop(self) -> None:
        """Safe to repeat, which also reaches the workers that have started since."""
        for pid in set(_alive().values()) - self._asked_to_stop:
            self._asked_to_stop.add(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def outcome(self) -> Report | None:
        """None while all is well and there is work left."""
        # In this order, a process that is seen dead has already written all it ever will.
        status = self._launcher.poll()
        started = {int(lock.stem) for lock in FOLDER.glob("*.lock")}
        gone = started - _alive().keys()
        reports = {int(f.stem): Report.decode(f.read_bytes()) for f in FOLDER.glob("*.json")}

        failures = [report.failure for report in reports.values() if report.failure]
        if (silent := gone - reports.keys()) and all(failure.echo for failure in failures):
            failures += self._silent_deaths(silent)
        if not failures and status is not None and (status != 0 or not reports):
            failures.append(self._launcher_failure(status))
        if failures:
            cause = min(failures, key=lambda failure: failure.order)
            return Report("failed", time.time(), self._stamped(cause))
        if status is None:
            return None
        stopped = any(report.state == "stopped" for report in reports.values())
        return Report("stopped" if stopped else "succeeded", time.time())

    def is_stalled(self, allowance: float, warm_up_allowance: float) -> bool:
        """True once no worker here has moved for as long as its stage allows."""
        beats = self._beats()
        ticks = {rank: beat.tick for rank, beat in beats.items()}
        if ticks != self._last_ticks:
            self._last_ticks = ticks
            self._moved = time.monotonic()
        warming_up = not beats or any(beat.warming_up for beat in beats.values())
        return time.monotonic() - self._moved > (warm_up_allowance if warming_up else allowance)

    def excuse(self) -> None:
        """The workers have good reason to be idle."""
        self._moved = time.monotonic()

    def explain_stall(self) -> Failure:
        """Puts every worker's stack in the log, and names the one furthest behind, if any."""
        alive = _alive()
        beats = self._beats()
        idle = time.monotonic() - self._moved
        for pid in alive.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        time.sleep(1)
        suspects = [Failure("no progress, and no worker to ask why", time.time(), tick=2**62)]
        for rank in sorted(alive.keys() & beats.keys()):
            stack = (FOLDER / f"{rank}.stack").read_text(errors="replace")
            print(f"Stack of rank {rank}:\n{stack or '(it does not answer)'}", flush=True)
            doing = beats[rank].doing if stack else "frozen"
            message = f"no progress for {idle:.0f} s, and {BEHIND} {doing}"
            tick = beats[rank].tick if stack else -1
            suspects.append(Failure(message, time.time(), rank, tick=tick))
        return self._stamped(root_cause(suspects))

    def kill(self) -> None:
        if self._launcher.poll() is None:
            kill_group(self._launcher.pid)
            self._launcher.wait()
        kill_leftovers()

    def _silent_deaths(self, ranks: set[int]) -> list[Failure]:
        """Explains the ranks that ended without leaving an outcome."""
        log, now = self._log_tail(), time.time()
        aborts = [abort for rank in sorted(ranks) if (abort := watchdog_abort(log, rank, now))]
        unexplained = [rank for rank in ranks if all(rank != abort.rank for abort in aborts)]
        return [*aborts, self._silent_death(min(unexplained))] if unexplained else aborts

    def _silent_death(self, rank: int) -> Failure:
        noticed = time.time()
        # Only the launcher, as its parent, learns which signal ended it.
        with suppress(subprocess.TimeoutExpired):
            if (status := self._launcher.wait(_LAUNCHER_VERDICT_SECONDS)) < 0:
                return self._launcher_failure(status)
        found = re.search(r"failed \(exitcode: (-?\d+)\)", self._log_tail())
        how = _describe(int(found[1])) if found else "ended"
        message = f"it {how} without raising an error"
        if not found or int(found[1]) == -signal.SIGKILL:
            message += ". If nobody killed it, the machine may have run out of memory"
        return Failure(message, noticed, rank)

    def _stamped(self, failure: Failure) -> Failure:
        steps = [beat.step for beat in self._beats().values()]
        return replace(failure, step=max(steps, default=0))

    def _beats(self) -> dict[int, Heartbeat]:
        return {int(file.stem): Heartbeat.read(file) for file in FOLDER.glob("*.beat")}

    def _launcher_failure(self, status: int) -> Failure:
        last_words = self._log_tail().strip().splitlines()[-6:] if status >= 0 else []
        return Failure("\n".join([f"the launcher {_describe(status)}", *last_words]), time.time())

    def _log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 65536))
            return log.read().decode(errors="replace")


def kill_leftovers(patience: float = 30) -> None:
    """Ends every worker with its loader processes, and waits until they are gone."""
    deadline = time.monotonic() + patience
    while (alive := _alive()) and time.monotonic() < deadline:
        for pid in alive.values():
            kill_group(pid)
        time.sleep(0.02)


def _alive() -> dict[int, int]:
    holders = {int(lock.stem): locks.holder(lock) for lock in FOLDER.glob("*.lock")}
    return {rank: pid for rank, pid in holders.items() if pid}


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
