"""Polls a run's provider, and records the run's state when it changes."""

import time
from dataclasses import replace
from typing import NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.states import (
    FINAL,
    STARTING,
    Failure,
    NodeState,
    NodeStatus,
    State,
    root_cause,
)
from imagenet18.formats.transitions import Ended, Queued, Started
from imagenet18.plan.options import seconds_in
from imagenet18.runs.fetch import fetch, read_progress
from imagenet18.runs.run import Run
from imagenet18.store.folder import FolderStore

_LONGEST_START_SECONDS = 1800
_LONGEST_LEASE_SECONDS = 1200  # of a node with no job, or with results that it cannot upload
_LONGEST_TRUST_SECONDS = 7  # for which any provider takes a heartbeat as proof of life


class Observation(NamedTuple):
    state: State
    node_states: list[str]
    error: str | None = None  # or why it is queued
    failure: Failure | None = None
    heartbeat: float | None = None  # the oldest of the live nodes'

    @property
    def final(self) -> bool:
        return self.state in FINAL


def observe(run: Run) -> Observation:
    if run.record.final:
        return _recorded(run)
    launching = locks.holder(run.launch_lock)
    run.reload()
    record = run.record
    if record.final or (launching and record.state in STARTING):
        return _recorded(run)
    if record.state in STARTING and not run.launch_lock.exists():  # another computer is starting it
        run.sync()
        if run.record.final or time.time() - record.updated < _LONGEST_START_SECONDS:
            return _recorded(run)
    statuses = run.provider.poll(run)
    if (seen := conclude(statuses)).final:
        _record_end(run, record.attempt, seen, statuses)
        return _recorded(run)
    if seen.state == State.QUEUED:
        run.apply(Queued(seen.error or ""))
    elif record.state == State.QUEUED:
        run.apply(Started())
    return seen


def observe_afresh(run: Run) -> Observation:
    """Observes until every live node has sent a new heartbeat, in case it has only just died."""
    first = seen = observe(run)
    give_up = time.monotonic() + _LONGEST_TRUST_SECONDS
    while first.heartbeat and seen.heartbeat == first.heartbeat and time.monotonic() < give_up:
        time.sleep(run.provider.poll_seconds)
        seen = observe(run)
    return seen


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
    if not (failures := {n: status.failure for n, status in enumerate(statuses) if status.failure}):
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
    who = f"node {node}" if cause.rank is None else f"rank {cause.rank}, on node {node}"
    cause = replace(cause, step=max(failure.step for failure in failures.values()))
    return Observation(State(states[node]), states, error if tied else f"{who}: {error}", cause)


def _recorded(run: Run) -> Observation:
    record = run.record
    states = record.node_states or [record.state] * record.machines
    return Observation(record.state, states, record.error)


def _record_end(run: Run, attempt: int, seen: Observation, statuses: list[NodeStatus]) -> None:
    run.sync()  # the statuses may be of an attempt that another computer has since started
    if run.record.attempt != attempt:
        return
    ended = min(time.time(), max((each.time for each in statuses), default=run.record.updated))
    unsaved = tuple(rank for rank, status in enumerate(statuses) if status.unsaved)
    lingers = run.record.attempts[-1].hourly_usd and (unsaved or run.record.state in STARTING)
    kept = _LONGEST_LEASE_SECONDS if lingers else seconds_in(run.options.keep)
    event = Ended(
        state=seen.state,
        time=ended,
        error=seen.error,
        non_retryable=bool(seen.failure and seen.failure.non_retryable),
        step=seen.failure.step if seen.failure else 0,
        node_states=tuple(seen.node_states),
        unsaved=unsaved,
        progress=read_progress(run),
        paid_until=max(ended, run.record.attempts[-1].started) + kept,
    )
    run.apply(event)
    with ignoring(Error, OSError):
        if isinstance(run.results(0), FolderStore):
            fetch(run)  # which costs nothing on one disk
