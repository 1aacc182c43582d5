"""An attempt: its timed stages, its outcome, and whether it is worth a restart.

The launcher and the agents both decide with these functions, so they agree.
"""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from imagenet18.formats.files import known_fields
from imagenet18.formats.states import (
    CRASHED,
    FINAL,
    Failure,
    NodeState,
    NodeStatus,
    State,
    root_cause,
)

_TIE_SECONDS = 3  # last heartbeats this close together count as simultaneous


class TimedStage(StrEnum):
    """In order. Those in OVERLAPPED run beside `SET_UP`, and the others one after another."""

    QUEUE = "queue"  # until the request that brought machines; nothing is billed
    BOOT = "boot"  # until every machine answers over SSH
    SET_UP = "set-up"  # until every agent has started
    PACKAGES = "packages"
    IMPORT = "torch import"
    DATA_COPY = "data copy"  # of what the workers need to start
    DATA_WAIT = "data wait"  # until the workers start
    WORKERS = "workers"
    UPLOAD = "upload"  # of the last results


OVERLAPPED = (TimedStage.PACKAGES, TimedStage.IMPORT, TimedStage.DATA_COPY)


def slowest(nodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns each stage's longest time on any node."""
    longest: dict[str, float] = {}
    for stages in nodes:
        longest |= {name: max(seconds, longest.get(name, 0)) for name, seconds in stages.items()}
    return longest


@dataclass(frozen=True)
class Attempt:
    """One start of a run: its launch, a restart or a resume."""

    started: float  # where machines are rented, the time of the last request for them
    machines: int  # 0 if that request was refused
    hourly_usd: float | None = None
    deadline: float | None = None
    ended: float | None = None
    paid_until: float | None = None  # later than `ended` where machines were kept
    state: State | None = None
    error: str | None = None
    step: int = 0  # where it failed
    non_retryable: bool = False
    restart: int = 0  # how many restarts have followed the launch or the resume, with this one
    upfront_usd: float = 0
    instance_type: str | None = None
    first_phase_gb: float | None = None
    stages: dict[str, float] = field(default_factory=dict)  # the seconds of each TimedStage

    def seconds(self, now: float) -> float:
        return (self.ended or now) - self.started + self.stages.get(TimedStage.QUEUE, 0)

    def paid_seconds(self, now: float) -> float:
        until = min(now, self.paid_until or now, self.deadline or now)
        return max(0, until - self.started) if self.machines else 0

    def usd(self, now: float) -> float:
        seconds = self.paid_seconds(now)
        return (self.hourly_usd or 0) * seconds / 3600 + (self.upfront_usd if seconds else 0)


class Observation(NamedTuple):
    state: State
    node_states: list[str]
    error: str | None = None  # or why it is queued
    failure: Failure | None = None
    heartbeat: float | None = None  # the oldest of the live nodes'

    @property
    def final(self) -> bool:
        return self.state in FINAL


def conclude(statuses: list[NodeStatus]) -> Observation:
    """Derives the run's state from its nodes'. Of several failures, it names the root cause."""
    if not statuses:
        return Observation(State.LOST, [], "the launch was killed before training began")
    if any(status.failure for status in statuses):
        # A node is lost once its peers, too, have lost contact with it.
        silent = NodeStatus.lost("it answers neither its peers nor this computer", time.time())
        statuses = [silent if each.state == NodeState.UNREACHABLE else each for each in statuses]
    states: list[str] = [status.state for status in statuses]
    note = next((status.note for status in statuses if status.note), None)
    if set(states) == {State.QUEUED}:
        return Observation(State.QUEUED, states, note)
    if live := [status.time for status in statuses if not status.final]:
        return Observation(State.RUNNING, states, heartbeat=min(live))
    failures = {n: status.failure for n, status in enumerate(statuses) if status.failure}
    if not failures:
        return Observation(
            State.STOPPED if State.STOPPED in states else State.SUCCEEDED, states, note
        )
    cause, tied = root_cause(list(failures.values()))
    node = next(node for node, failure in failures.items() if failure is cause)
    error = cause.message
    if cause.doing:
        behind = (
            "no one rank is behind: each"
            if tied or cause.rank is None
            else "this rank is behind: it"
        )
        error += f", and {behind} is {cause.doing}"
    tied |= len(failures) > 1 and all(
        each is cause for each in failures.values()
    )  # the whole job's
    who = f"node {node}" if cause.rank is None else f"rank {cause.rank}, on node {node}"
    cause = replace(cause, step=max(failure.step for failure in failures.values()))
    return Observation(State(states[node]), states, error if tied else f"{who}: {error}", cause)


def final_statuses(statuses: list[NodeStatus | None], now: float) -> list[NodeStatus]:
    """Returns a final status for each node. One that wrote no outcome is lost."""
    last_heard = {
        node: each.time if each else now
        for node, each in enumerate(statuses)
        if not (each and each.final)
    }

    def lost(node: int) -> NodeStatus:
        # A scheduler kills the rest when one node fails, and heartbeats cannot tell which it was.
        last = last_heard[node]
        others = [n for n, t in last_heard.items() if n != node and abs(t - last) < _TIE_SECONDS]
        who = f"node {others[0]}" if len(others) == 1 else f"{len(others)} other nodes"
        return NodeStatus.lost("it went silent" + (f", as did {who}" if others else ""), last)

    return [each if each and each.final else lost(node) for node, each in enumerate(statuses)]


def attempts_of_job(statuses: Iterable[NodeStatus | None], first: int) -> list[Attempt]:
    """Returns a job's attempts as its nodes tell them, without starts. The last has no outcome."""
    written = [status for status in statuses if status and status.attempt >= first]
    if not written:
        return []
    newest = max(written, key=lambda status: status.attempt)
    ended = [Attempt(**known_fields(Attempt, each)) for each in newest.earlier]
    ended = [replace(each, state=each.state and State(each.state)) for each in ended]
    return [*ended, Attempt(0, 0)]


def with_outcome(attempt: Attempt, statuses: list[NodeStatus]) -> Attempt:
    """Returns the attempt as it ended. Every status must be final."""
    seen = conclude(statuses)
    return replace(
        attempt,
        ended=max(attempt.started, *(status.time for status in statuses)),
        state=seen.state,
        error=seen.error,
        step=seen.failure.step if seen.failure else 0,
        non_retryable=bool(seen.failure and seen.failure.non_retryable),
        stages=attempt.stages | slowest(status.stages for status in statuses),
    )


def why_not_restart(attempts: list[Attempt]) -> str | None:
    def signature(attempt: Attempt) -> tuple[object, ...]:
        # Without the error's numbers, since addresses, ids and timings differ from try to try.
        return attempt.state, attempt.step, re.sub(r"\d", "", attempt.error or "")

    *earlier, last = attempts
    if last.state not in CRASHED:
        return f"it has {last.state}"
    if last.non_retryable:
        return "the same would happen again"
    if last.state == State.FAILED and signature(last) in map(signature, earlier):
        return "the same error, with no progress since the last time, is a bug"
    return None


def should_restart(attempts: list[Attempt], max_restarts: int) -> bool:
    """Whether a job that nobody asked to stop goes on after the last of its attempts."""
    met_its_time_limit = attempts[-1].state == State.STOPPED
    return len(attempts) <= max_restarts and (met_its_time_limit or not why_not_restart(attempts))
