"""Streams of what a run says, which end when it does."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from imagenet18.errors import UnreachableError
from imagenet18.formats import events, locks
from imagenet18.formats.events import Event, decode_events
from imagenet18.formats.job import log_name
from imagenet18.parallel import in_parallel
from imagenet18.runs.observe import Observation, observe
from imagenet18.runs.run import Run
from imagenet18.store.lines import LineReader, offset_of_last

_POLL_SECONDS = {"local": 0.3, "ssh": 0.5, "aws": 1.0}


def observations(run: Run, through_restarts: bool = False) -> Iterator[Observation]:
    """Whatever is read after the last one is complete."""
    while True:
        restarter = locks.holder(run.follow_lock) if through_restarts else None
        if through_restarts:
            run.reload()
        yield (seen := observe(run))
        will_restart = seen.state in ("failed", "lost") and restarter not in (None, os.getpid())
        if seen.final and not will_restart:
            return
        time.sleep(_POLL_SECONDS[run.record.provider])


def follow_events(
    run: Run, through_restarts: bool = False
) -> Iterator[tuple[str, list[str], list[Event]]]:
    """The run's state, its nodes' states and the new events, again and again.

    Each attempt's events are read from their start, since a new node's file may be shorter.
    """
    reader = LineReader(events.FILE)
    attempt = run.record.attempt
    for seen in observations(run, through_restarts):
        if attempt != (attempt := run.record.attempt):
            reader = LineReader(events.FILE)
        arrived: list[Event] = []
        with suppress(UnreachableError):
            arrived += decode_events(reader.new_lines(run.results(0)))
        yield seen.state, seen.node_states, arrived


def log_lines(
    run: Run, nodes: Sequence[int], last: int | None, follow: bool
) -> Iterator[tuple[int, bytes]]:
    """Each line with its node. `last` skips all but so many of each node's lines so far."""

    def open_reader(node: int) -> LineReader:
        offset = 0 if last is None else offset_of_last(run.results(node), log_name(node), last)
        return LineReader(log_name(node), offset)

    observe(run)  # which finds out where each log is best read
    readers = dict(zip(nodes, in_parallel(open_reader, nodes), strict=True))
    for _ in observations(run, through_restarts=True) if follow else [None]:
        for node, reader in readers.items():
            try:
                yield from ((node, line) for line in reader.new_lines(run.results(node)))
            except UnreachableError:
                if not follow:
                    raise
    yield from ((node, line) for node, reader in readers.items() for line in reader.rest())
