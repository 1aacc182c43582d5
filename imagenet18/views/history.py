"""A run's events as one story. What a restart did over again is told only the second time."""

from collections.abc import Iterable

from imagenet18.formats.events import Event


def without_repeats(events: Iterable[Event]) -> list[Event]:
    story: list[Event] = []
    for event in events:
        if event["kind"] == "start":
            position = event["position"]
            story = [earlier for earlier in story if not _is_redone(earlier, position)]
        story.append(event)
    return story


def of_kind(story: list[Event], *kinds: str) -> list[Event]:
    return [event for event in story if event["kind"] in kinds]


def unfinished_epoch(story: list[Event]) -> list[Event]:
    """The seconds of the steps that no epoch's event has summed, under that event's keys."""
    ended = {event["epoch"] for event in of_kind(story, "epoch", "unvalidated")}
    sums, logged = [], 0
    for step in (event for event in of_kind(story, "step") if event["epoch"] not in ended):
        count = step["step"] - logged  # an event holds the means since the one before
        logged = step["step"]
        waits = {key: count * step[key] for key in ("data_seconds", "network_seconds")}
        sums.append(
            waits | {"compute_seconds": max(0, count * step["seconds"] - sum(waits.values()))}
        )
    return sums


def dawnbench_tsv(story: list[Event]) -> str:
    """Epochs count from 1 there. A run that only evaluated has none."""
    trained = not any(start["settings"]["evaluate"] for start in of_kind(story, "start"))
    rows = [
        f"{event['epoch'] + 1}\t{event['hours']:.5f}\t{event['top1']:.3f}\t{event['top5']:.3f}\n"
        for event in of_kind(story, "epoch")
        if trained
    ]
    return "epoch\thours\ttop1Accuracy\ttop5Accuracy\n" + "".join(rows)


def _is_redone(event: Event, position: Event) -> bool:
    if event["kind"] in ("epoch", "unvalidated"):
        return bool(event["epoch"] >= position["epoch"])
    return bool(event.get("images_seen", 0) > position["images_seen"])
