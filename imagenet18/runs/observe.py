"""Follows a run: it records the run's state as that changes, and streams its events and logs."""

import os
import time
from collections.abc import Iterator, Sequence
from itertools import chain

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import events, locks
from imagenet18.formats.attempts import Observation, TimedStage, conclude, slowest
from imagenet18.formats.event_types import Event, decode_events
from imagenet18.formats.job import log_name
from imagenet18.formats.states import (
    CRASHED,
    NodeState,
    NodeStatus,
    State,
)
from imagenet18.formats.transitions import Ended, Queued, Started
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import seconds_in
from imagenet18.runs.fetch import fetch, read_progress
from imagenet18.runs.run import Run
from imagenet18.store.folder import FolderStore
from imagenet18.store.lines import LineReader, offset_of_last

_LONGEST_START_SECONDS = 1800
_LONGEST_LEASE_SECONDS = 1200  # of a node with no job, or with results that it cannot upload
_LONGEST_TRUST_SECONDS = 7  # for which any provider takes a heartbeat as proof of life
Update = tuple[Observation, list[Event], list[str]]  # with the new events, or a script's output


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


def observations(run: Run, through_restarts: bool = False) -> Iterator[Observation]:
    """Observes the run until it ends. Whatever is read after the last one is complete."""
    while True:
        restarter = locks.holder(run.follow_lock) if through_restarts else None
        if through_restarts:
            run.reload()
        yield (seen := observe(run))
        if seen.final and not (seen.state in CRASHED and restarter not in (None, os.getpid())):
            return
        time.sleep(run.provider.poll_seconds)


def follow_run(run: Run, through_restarts: bool = False) -> Iterator[Update]:
    """Yields updates, reading each attempt from the start, as a new node's file may be shorter."""
    is_script, attempt = bool(run.options.script), None
    for seen in observations(run, through_restarts):
        if attempt != (attempt := run.record.attempt):
            reader = LineReader(log_name(0) if is_script else events.FILE)
        lines: list[bytes] = []
        with ignoring(UnreachableError):
            lines += [] if seen.state == State.QUEUED else reader.new_lines(run.results(0))
        if is_script:
            yield seen, [], list(map(_as_text, lines + (reader.rest() if seen.final else [])))
        else:
            yield seen, list(decode_events(lines)), []


def log_lines(
    run: Run, nodes: Sequence[int], last: int | None, follow: bool
) -> Iterator[tuple[int, str]]:
    """Yields each line with its node. `last` skips all but so many of each node's lines so far."""

    def open_reader(node: int) -> LineReader:
        offset = 0 if last is None else offset_of_last(run.results(node), log_name(node), last)
        return LineReader(log_name(node), offset)

    observe(run)  # which finds out where each log is best read
    readers = dict(zip(nodes, in_parallel(open_reader, nodes), strict=True))
    for seen in chain([None], observations(run, through_restarts=True) if follow else []):
        if seen and seen.state == State.QUEUED:
            continue
        for node, reader in readers.items():
            with ignoring(*([UnreachableError] if follow else [])):
                yield from ((node, _as_text(line)) for line in reader.new_lines(run.results(node)))
    yield from ((n, _as_text(line)) for n, reader in readers.items() for line in reader.rest())


def _as_text(line: bytes) -> str:
    return line.decode(errors="replace")
