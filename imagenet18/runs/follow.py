"""Streams a run's state, events and logs until it ends."""

import os
import time
from collections.abc import Iterator, Sequence
from itertools import chain

from imagenet18.debug import ignoring
from imagenet18.errors import UnreachableError
from imagenet18.formats import events, locks
from imagenet18.formats.attempts import Observation
from imagenet18.formats.event_types import Event, decode_events
from imagenet18.formats.job import log_name
from imagenet18.formats.states import CRASHED, State
from imagenet18.parallel import in_parallel
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.store.lines import LineReader, offset_of_last

Update = tuple[Observation, list[Event], list[str]]  # with the new events, or a script's output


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
