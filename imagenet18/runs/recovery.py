"""Continues a run: when asked to, and unasked while a command is following it."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats import locks
from imagenet18.formats.record import Attempt, Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Tell
from imagenet18.runs.fetch import fetch
from imagenet18.runs.planning import changed_options, plan_resume
from imagenet18.runs.preflight import User, clear_for_launch
from imagenet18.runs.run import Run
from imagenet18.runs.start import start
from imagenet18.runs.stop import release, restarts_are_forbidden

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_HOLD_SECONDS = 240  # inside the lease that the agent's `hold` gives


def plan_next_attempt(
    run: Run, changes: dict[str, Any], flags: list[str], user: User, asked: bool = True
) -> Plan:
    """Also points the run at the provider that has checked the plan."""
    record = run.record
    options = changed_options(run.options, record, changes)
    if record.unsaved:
        _save_for_the_nodes(run)
    elif not run.vault and (changes or "lost" in record.node_states):
        fetch(run)  # the new nodes are not the old ones, so the checkpoints must pass through here
    planner = partial(plan_resume, record=run.record, new_flags=flags, keep_deadline=not asked)
    run.provider, plan = clear_for_launch(options, planner, user)
    return plan


@contextmanager
def following(run: Run) -> Iterator[None]:
    """Tells other commands that a failed run is about to be restarted."""
    locks.hold(run.follow_lock)
    try:
        yield
    finally:
        locks.let_go(run.follow_lock)


def see_through(run: Run, watch: Callable[[], None], tell: Tell) -> None:
    """Calls `watch`, which returns when an attempt ends, and restarts until there is no point."""
    watch()
    limit = run.options.max_restarts
    first = run.record.attempt
    began = True
    for restart in range(1, limit + 1):
        if reason := why_not_restart(run.record.attempts[first - 1 :]):
            if run.record.state in ("failed", "lost"):
                tell(f"Not restarting: {reason}.")
            return
        pause = pause_before(restart, began)
        tell(f"{run.record.error}\nRestart {restart} of {limit}, in {pause} s")
        _hold_or_release(run, tell)
        time.sleep(pause)
        try:
            plan = plan_next_attempt(run, {}, [], _Absent(tell), asked=False)
            if restarts_are_forbidden(run):
                return
            start(run, plan, tell, followed=True)
        except Error as error:
            tell(f"The restart failed: {error}")
            began = False
            run.sync()
            if not run.record.final:  # someone else has resumed it
                watch()
                return
        else:
            began = True
            watch()


def pause_before(restart: int, last_one_began: bool) -> int:
    """A crash is over at once. A host that is rebooting, or a dry region, needs time."""
    if not last_one_began:
        return _LONGEST_PAUSE_SECONDS
    return min(int(_FIRST_PAUSE_SECONDS * 4 ** (restart - 1)), _LONGEST_PAUSE_SECONDS)


def why_not_restart(attempts: list[Attempt]) -> str | None:
    *earlier, last = attempts
    if last.state not in ("failed", "lost"):
        return f"it has {last.state}"
    if last.lasting:
        return "the same would happen again"
    if last.state == "failed" and _gist(last) in map(_gist, earlier):
        return f"the same error at the same step ({last.step}) is a bug, not bad luck"
    return None


def _gist(attempt: Attempt) -> tuple[str | None, int, str]:
    """Without the error's numbers, since addresses, ids and timings differ from try to try."""
    return attempt.state, attempt.step, re.sub(r"\d", "", attempt.error or "")


def _hold_or_release(run: Run, tell: Tell) -> None:
    """After a crash the machines are sound, and new ones would take minutes or not be had."""

    def hold(machine: Machine) -> bool:
        with suppress(UnreachableError):
            return run.call_agent(machine, "hold").status == 0
        return False

    if not run.vault or run.record.released:
        return
    if run.record.unsaved:
        _save_for_the_nodes(run)
    cloud = run.record.cloud
    if run.record.state == "failed" and all(in_parallel(hold, run.record.nodes)):
        held_until = time.time() + _HOLD_SECONDS
        run.save(
            cloud=cloud | {"held_until": held_until},
            attempts=run.amend_attempt(paid_until=held_until),
        )
        return
    if run.options.spot:
        run.save(cloud=cloud | {"dry_zone": cloud.get("zone")})
    release(run, tell)


def _save_for_the_nodes(run: Run) -> None:
    """What the nodes could not put in S3, this computer may. The next fleet looks only there."""
    fetch(run)
    if (vault := run.vault) and (run.folder / "last.pt").exists():
        with (run.folder / "last.pt").open("rb") as file:
            vault.upload(file, "last.pt")


class _Absent:
    """The user, who agreed to this run and its deadline, and is not asked again."""

    def __init__(self, tell: Tell) -> None:
        self._tell = tell

    def tell(self, text: str) -> None:
        self._tell(text)

    def show(self, plan: Plan) -> None:
        pass

    def confirm(self, question: str) -> None:
        pass

    def accepts(self, question: str) -> bool:
        return False


def check_resumable(run: Run, state: str) -> None:
    if state == "succeeded":
        raise UsageError(f"{run.name} has already succeeded")
    if state not in ("stopped", "failed", "lost") or is_being_restarted(run):
        raise UsageError(f"{run.name} is still live", "watch it with `imagenet18 status --watch`")
    if not run.record.schedule:
        raise UsageError(f"{run.name} cannot be resumed: {run.record.error}")


def is_needed(run: Run, state: str) -> bool:
    return state == "lost" and not is_being_restarted(run) and not restarts_are_forbidden(run)


def is_being_restarted(run: Run) -> bool:
    return run.record.state in ("failed", "lost") and locks.holder(run.follow_lock) is not None
