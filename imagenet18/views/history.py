"""Merges a run's attempts into one history, in which redone work counts once."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.event_types import Event, Start, Step, Unvalidated, Validated, select
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State


def without_repeats(events: Iterable[Event]) -> list[Event]:
    """Drops the events that a restart repeated, and renumbers epochs after an extension."""
    history: list[tuple[int, Event]] = []  # each with the extension that it was in
    extension = 0
    for event in events:
        if event["kind"] == "start":
            extension = event.get("extensions", 0)
            history = [
                (number, earlier)
                for number, earlier in history
                if number < extension or not _is_redone(earlier, event["position"])
            ]
        history.append((extension, event))
    offsets = _epoch_offsets([event for _, event in history])
    return [_renumbered(event, offsets.get(number, 0)) for number, event in history]


def epoch_ends(events: list[Event]) -> list[Validated | Unvalidated]:
    ends: list[Validated | Unvalidated] = [*select(events, Validated), *select(events, Unvalidated)]
    return sorted(ends, key=lambda event: event["epoch"])


def unfinished_epoch(events: list[Event]) -> list[dict[str, float]]:
    """Sums the seconds of the steps that no epoch's event covers, under that event's keys."""
    ended = {event["epoch"] for event in epoch_ends(events)}
    sums, logged = [], 0
    for step in select(events, Step):
        if step["epoch"] in ended:
            continue
        count, logged = step["step"] - logged, step["step"]  # it holds the means since the last
        data, network = count * step["data_seconds"], count * step["network_seconds"]
        compute = max(0, count * step["seconds"] - data - network)
        sums.append({"data_seconds": data, "network_seconds": network, "compute_seconds": compute})
    return sums


def bare_record(name: str, events: list[Event]) -> RunRecord:
    """Pieces a record together for a trainer that ran alone. It has no provider."""
    attempts: list[Attempt] = []
    start: Any = None
    for event in events:
        if event["kind"] == "start":
            start = event
            attempts.append(Attempt(event["time"], start["machines"], state=State.LOST))
        if attempts:
            attempts[-1] = replace(attempts[-1], ended=event["time"])
        if attempts and event["kind"] == "end":
            state = State.STOPPED if event["reason"] == "stopped" else State.SUCCEEDED
            attempts[-1] = replace(attempts[-1], state=state)
    return replace(
        RunRecord.blank(name, "", attempts[0].started, ""),
        state=attempts[-1].state or State.LOST,
        machines=start["machines"],
        gpus_per_machine=start["world"] // start["machines"],
        attempts=attempts,
    )


def dawnbench_tsv(events: list[Event]) -> str:
    """Formats the scores for DAWNBench, which counts epochs from 1."""
    trained = not any(start["settings"]["evaluate"] for start in select(events, Start))
    rows = [
        f"{event['epoch'] + 1}\t{event['hours']:.5f}\t{event['top1']:.3f}\t{event['top5']:.3f}\n"
        for event in select(events, Validated)
        if trained
    ]
    return "epoch\thours\ttop1Accuracy\ttop5Accuracy\n" + "".join(rows)


def _epoch_offsets(events: list[Event]) -> dict[int, int]:
    """Returns, for each extension, the total number of epochs that the run has gone back."""
    offsets = {0: 0}
    for earlier, start in pairwise(select(events, Start)):
        if (extension := start.get("extensions", 0)) > earlier.get("extensions", 0):
            went_back = earlier["epochs"] - start["position"]["epoch"]
            offsets.setdefault(extension, max(offsets.values()) + went_back)
    return offsets


def _renumbered(event: Any, offset: int) -> Event:
    shifted: Event = event | {"epoch": event["epoch"] + offset} if "epoch" in event else event
    return shifted


def _is_redone(event: Any, position: dict[str, int]) -> bool:
    if event["kind"] in ("epoch", "unvalidated", "classes"):
        return bool(event["epoch"] >= position["epoch"])
    return bool(event.get("images_seen", 0) > position["images_seen"])
