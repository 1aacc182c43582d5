"""Where a run is, by the end of its events."""

from contextlib import suppress

from imagenet18.errors import UnreachableError
from imagenet18.formats import events
from imagenet18.formats.events import Progress, decode_events
from imagenet18.runs.run import Run
from imagenet18.store.base import Store
from imagenet18.store.lines import lines_backwards


def read_progress(run: Run) -> Progress:
    progress = Progress()
    if not (run.record.final and run.record.progress):
        with suppress(UnreachableError):
            progress = progress_in(run.results(0))
    return Progress(run.record.progress | progress.latest)


def progress_in(results: Store) -> Progress:
    """Reads back from the end only as far as the last validation, however long the run."""
    progress = Progress()
    with suppress(UnreachableError):  # what was read before the line dropped still holds
        for _, line in lines_backwards(results, events.FILE):
            if "step" in progress.latest and events.is_step(line):
                continue
            for event in decode_events([line]):
                progress.latest.setdefault(event["kind"], event)
            if {"epoch", "step"} <= progress.latest.keys():
                break
    return progress
