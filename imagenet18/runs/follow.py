"""Streams of what a run says, which end when it does."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from imagenet18.formats import events
from imagenet18.formats.events import Event, decode_events
from imagenet18.formats.job import log_name
from imagenet18.remote.node import UnreachableError
from imagenet18.runs.observe import Observation, observe
from imagenet18.runs.run import Run
from imagenet18.store.lines import LineReader, offset_of_last

_POLL_SECONDS = 0.3


def observations(run: Run) -> Iterator[Observation]:
    """Whatever is read after the last one is complete."""
    while not (seen := observe(run)).final:
        yield seen
        time.sleep(_POLL_SECONDS)
    yield seen


def follow_events(run: Run) -> Iterator[tuple[Observation, list[Event]]]:
    reader = LineReader(events.FILE)
    for seen in observations(run):
        arrived: list[Event] = []
        with suppress(UnreachableError):
            arrived += decode_events(reader.new_lines(run.results(0)))
        yield seen, arrived


def log_lines(
    run: Run, nodes: Sequence[int], last: int | None, follow: bool
) -> Iterator[tuple[int, bytes]]:
    """Each line with its node. `last` skips all but so many of each node's lines so far."""
    readers = {}
    for node in nodes:
        offset = 0 if last is None else offset_of_last(run.results(node), log_name(node), last)
        readers[node] = LineReader(log_name(node), offset)
    for _ in observations(run) if follow else [None]:
        for node, reader in readers.items():
            with suppress(*([UnreachableError] if follow else [])):
                yield from ((node, line) for line in reader.new_lines(run.results(node)))
    yield from ((node, line) for node, reader in readers.items() for line in reader.rest())
