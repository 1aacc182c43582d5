"""Polls a run's provider, and records the run's state when it changes."""

import time

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.attempts import Observation, conclude
from imagenet18.formats.stages import TimedStage, slowest
from imagenet18.formats.states import (
    NodeState,
    NodeStatus,
    State,
)
from imagenet18.formats.transitions import Ended, Queued, Started
from imagenet18.plan.options import seconds_in
from imagenet18.runs.fetch import fetch, read_progress
from imagenet18.runs.run import Run
from imagenet18.store.folder import FolderStore

_LONGEST_START_SECONDS = 1800
_LONGEST_LEASE_SECONDS = 1200  # of a node with no job, or with results that it cannot upload
_LONGEST_TRUST_SECONDS = 7  # for which any provider takes a heartbeat as proof of life


def observe(run: Run) -> Observation:
    if run.record.final:
        return _recorded(run)
    launching = locks.holder(run.launch_lock)
    run.reload()
    record = run.record
    if record.final or (launching and run.record.is_starting):
        return _recorded(run)
    if run.record.is_starting and not run.launch_lock.exists():  # another computer is starting it
        run.sync()
        if run.record.final or time.time() - record.updated < _LONGEST_START_SECONDS:
            return _recorded(run)
    job, statuses = run.record.job, run.provider.reconcile(run)
    seen = conclude(statuses)
    if seen.final:
        _record_end(run, job, seen, statuses)
        return _recorded(run)
    if seen.state == State.QUEUED:
        run.apply(Queued(seen.error or ""))
    elif run.record.state == State.QUEUED:
        if set(seen.node_states) == {NodeState.UNREACHABLE}:
            return seen._replace(state=State.QUEUED, error=run.record.reason, heartbeat=None)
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


def _recorded(run: Run) -> Observation:
    record = run.record
    states = record.node_states or [record.state] * record.machines
    return Observation(record.state, states, record.reason or record.error)


def _record_end(run: Run, job: int, seen: Observation, statuses: list[NodeStatus]) -> None:
    run.sync()  # the statuses may be of a job that another computer has since started
    ended = min(time.time(), max((each.time for each in statuses), default=run.record.updated))
    unsaved = tuple(rank for rank, status in enumerate(statuses) if status.unsaved)
    stages = slowest(status.stages for status in statuses)
    lingers = run.record.attempts[-1].hourly_usd and (unsaved or run.record.is_starting)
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
        paid_until=max(ended, run.record.attempts[-1].started)
        + stages.get(TimedStage.UPLOAD, 0)
        + kept,
        stages=stages,
    )
    run.apply(event, job=job)
    with ignoring(Error, OSError):
        if run.record.final and isinstance(run.results(0), FolderStore):
            fetch(run)  # which costs nothing on one disk
