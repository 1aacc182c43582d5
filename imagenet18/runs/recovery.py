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
from imagenet18.recipe.settings import parse_flags
from imagenet18.runs.fetch import fetch
from imagenet18.runs.handover import bring_s3_up_to_date
from imagenet18.runs.observe import Observation
from imagenet18.runs.planning import changed_options, plan_resume
from imagenet18.runs.preflight import User, clear_for_launch
from imagenet18.runs.progress import read_progress
from imagenet18.runs.run import Run
from imagenet18.runs.start import start
from imagenet18.runs.stop import IF_GONE, release, restarts_are_forbidden

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_HOLD_SECONDS = 240  # inside the lease that the agent's `hold` gives


def plan_next_attempt(
    run: Run, changes: dict[str, Any], flags: list[str], user: User, asked: bool = True
) -> Plan:
    """Also points the run at the provider that has checked the plan."""
    options = changed_options(run.options, run.record, changes)
    if run.vault:
        bring_s3_up_to_date(run)
    elif asked or "lost" in run.record.node_states:
        _fetch_or_do_without(run, user, moving="hosts" in changes)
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
    with suppress(UnreachableError):  # the restart tries again, and says so if it fails
        bring_s3_up_to_date(run)
    if run.record.unsaved:  # these machines hold the only copy
        return
    cloud = run.record.cloud
    if run.record.state == "failed" and all(in_parallel(hold, run.record.nodes)):
        held_until = time.time() + _HOLD_SECONDS
        run.save(
            cloud=cloud | {"held_until": held_until},
            attempts=run.amend_attempt(paid_until=held_until),
        )
        return
    release(run, tell)


def _fetch_or_do_without(run: Run, user: User, moving: bool) -> None:
    """The new nodes may not be the old ones, and then the checkpoints must pass through here."""
    try:
        fetch(run)
    except UnreachableError as error:
        if not (run.folder / "last.pt").exists():
            raise Error(
                error.problem, "its checkpoints are all there, so try when it answers"
            ) from error
        if not moving:
            raise Error(
                error.problem, "try again when it answers, or give other --hosts"
            ) from error
        user.tell(f"Warning: {error.problem}")
        user.confirm("Go on from the checkpoint that was last fetched? Any later work is lost.")
        run.note(fetched=True)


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


def check_resumable(run: Run, seen: Observation, flags: dict[str, Any]) -> None:
    """`flags` are the trainer flags that the next attempt changes."""
    state = seen.state
    if set(seen.node_states) == {"unreachable"} and not run.vault:
        raise UsageError(f"{run.name}'s nodes do not answer, and may still be training", IF_GONE)
    if state == "succeeded":
        _check_extendable(run, flags)
    elif state not in ("stopped", "failed", "lost") or run.is_being_restarted():
        raise UsageError(f"{run.name} is still live", "watch it with `imagenet18 status --watch`")
    if not run.record.schedule:
        raise UsageError(f"{run.name} cannot be resumed: {run.record.error}")


def _check_extendable(run: Run, flags: dict[str, Any]) -> None:
    if not flags.get("extra_epochs"):
        raise UsageError(f"{run.name} has already succeeded", "to train on, add --extra-epochs N")
    before, _ = parse_flags(run.record.trainer_flags)
    if before.keys() & {"bench", "evaluate"}:
        raise UsageError(f"{run.name} did no training, so it cannot train on")
    settings, progress = before | flags, read_progress(run)
    target = settings.get("target_top5") or progress.get("epoch", "target_top5")
    best = progress.get("epoch", "best_top5")
    if target and best is not None and best >= target and not settings.get("no_early_stop"):
        raise UsageError(
            f"{run.name} has reached its target of {target:g}%",
            "to train on, add `-- --no-early-stop`, or a higher `-- --target-top5`",
        )


def is_needed(run: Run, state: str) -> bool:
    return state == "lost" and not run.is_being_restarted() and not restarts_are_forbidden(run)
