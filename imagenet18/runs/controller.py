"""Follows a run to its end, replaces the machines that it loses, and plans a resume."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats import locks
from imagenet18.formats.attempts import Observation, why_not_restart
from imagenet18.formats.states import CRASHED, RESUMABLE, NodeState, State
from imagenet18.formats.transitions import Fetched
from imagenet18.plan.options import seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Log, User
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.settings import target_of
from imagenet18.runs.fetch import fetch, read_progress, upload_rescued
from imagenet18.runs.planning import ResumePlanner, changed_options
from imagenet18.runs.preflight import clear_for_launch
from imagenet18.runs.run import Run
from imagenet18.runs.start import start
from imagenet18.runs.stop import IF_GONE, finalize, release, restarts_are_forbidden

_LONGEST_PAUSE_SECONDS = 60


class _Unattended(NamedTuple):
    """The user during a restart, who agreed to this run and its deadline and is not asked again."""

    say: Log

    def log(self, text: str) -> None:
        self.say(text)

    def show(self, plan: Plan) -> None: ...

    def confirm(self, question: str) -> None: ...

    def accepts(self, question: str) -> bool:
        return False


def run_with_restarts(run: Run, plan: Plan, watch: Callable[[], None], log: Log) -> None:
    """Starts a job, and sees the run through. `watch` returns when a job has ended."""
    start(run, plan, log)
    locks.hold(run.follow_lock)  # tells other commands that a lost run will be restarted
    try:
        watch()
        _replace_machines(run, plan.attempt, watch, log)
    finally:
        locks.release(run.follow_lock)
    finalize(run, log, keep=seconds_in(run.options.keep) > 0 and not restarts_are_forbidden(run))


def _replace_machines(run: Run, first: int, watch: Callable[[], None], log: Log) -> None:
    """Starts another job while restarts are left, which means that the agents lost a node."""
    limit, restart, began = run.options.max_restarts, 0, True
    while run.record.state in CRASHED:
        restart = max(restart, run.record.attempts[-1].restart) + 1
        if restart > limit or restarts_are_forbidden(run):
            return
        if reason := why_not_restart(run.record.attempts[first - 1 :]):
            log(f"Not restarting: {reason}.")
            return
        pause = pause_before(restart, began)
        log(f"{run.record.error}\nRestart {restart} of {limit}, in {pause} s")
        with ignoring(UnreachableError):  # the restart tries again, and says so if it fails
            upload_rescued(run)
        if not (run.record.released or run.record.unsaved):  # or they may hold the only copy
            release(run, log)
        time.sleep(pause)
        try:
            plan = plan_next_attempt(run, {}, [], _Unattended(log), asked=False)
            if restarts_are_forbidden(run):
                return
            start(run, plan, log, restart)
            began = True
        except Error as error:
            log(f"The restart failed: {error}")
            began = False
            run.sync()
            if not run.record.final:  # someone else has resumed it
                watch()
                return
        else:
            watch()


def pause_before(restart: int, last_one_began: bool) -> int:
    """Backs off from 1 s. A host that is rebooting, or a region with no capacity, needs longer."""
    return min(int(4 ** (restart - 1)) if last_one_began else 999, _LONGEST_PAUSE_SECONDS)


def plan_next_attempt(
    run: Run, changes: dict[str, Any], flags: list[str], user: User, asked: bool = True
) -> Plan:
    """Plans a resume or a restart, and points the run at the provider that has checked it."""
    options = changed_options(run.options, run.record, changes)
    if options.script and flags:
        options = options.changed(trainer_flags=flags)
    planner = ResumePlanner(run, options, flags, keep_deadline=not asked)
    upload_rescued(run)
    if not run.handle.output and (asked or State.LOST in run.record.node_states):
        _fetch_for_new_nodes(run, user, moving="hosts" in changes)
    run.provider, plan = clear_for_launch(options, planner, user)
    return plan


def _fetch_for_new_nodes(run: Run, user: User, moving: bool) -> None:
    """Fetches the checkpoints, since the next nodes may not be the last ones."""
    try:
        fetch(run)
    except UnreachableError as error:
        if not any((run.folder / name).exists() for name in ("last.pt", "results")):
            raise Error(
                error.problem, "its checkpoints are all there; try when it answers"
            ) from error
        if not moving:
            raise Error(
                error.problem, "try again when it answers, or give other --hosts"
            ) from error
        user.log(f"Warning: {error.problem}")
        user.confirm("Go on from the checkpoint that was last fetched? Any later work is lost.")
        run.apply(Fetched(run.record.speeds, {}, tuple(node.rank for node in run.record.nodes)))


def check_resumable(run: Run, seen: Observation, new_flags: list[str]) -> None:
    if set(seen.node_states) == {NodeState.UNREACHABLE} and not run.handle.output:
        raise UsageError(f"{run.name}'s nodes do not answer, and may still be training", IF_GONE)
    if not run.record.has_workload:
        raise UsageError(f"{run.name} cannot be resumed: {run.record.error}")
    if seen.state == State.SUCCEEDED and run.options.script:
        raise UsageError(f"{run.name} has already succeeded", "launch it again")
    if seen.state == State.SUCCEEDED:
        _check_extendable(run, parse_flags(new_flags)[0])
    elif seen.state not in RESUMABLE or run.is_being_restarted():
        raise UsageError(f"{run.name} is still live", "watch it with `imagenet18 status --watch`")


def _check_extendable(run: Run, flags: dict[str, Any]) -> None:
    if not flags.get("extra_epochs"):
        raise UsageError(f"{run.name} has already succeeded", "to train on, add --extra-epochs N")
    before, _ = parse_flags(run.record.trainer_flags)
    if before.keys() & {"bench", "evaluate"}:
        raise UsageError(f"{run.name} did no training, so it cannot train on")
    settings, last = before | flags, read_progress(run).get("epoch", {})
    named = next((each for each in (flags, before, last) if target_of(each)[1]), {})
    metric, target = target_of(named)
    best = last.get(f"best_{metric}")
    if target and best is not None and best >= target and not settings.get("no_early_stop"):
        raise UsageError(
            f"{run.name} has reached its target of {target:g}%",
            f"to train on, add `-- --no-early-stop`, or a higher `-- --target-{metric}`",
        )


def needs_resuming(run: Run, state: State) -> bool:
    return state == State.LOST and not run.is_being_restarted() and not restarts_are_forbidden(run)
