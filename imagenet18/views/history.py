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


def dawnbench_tsv(story: list[Event]) -> str:
    """Epochs count from 1 there."""
    rows = [
        f"{event['epoch'] + 1}\t{event['hours']:.5f}\t{event['top1']:.3f}\t{event['top5']:.3f}\n"
        for event in of_kind(story, "epoch")
    ]
    return "epoch\thours\ttop1Accuracy\ttop5Accuracy\n" + "".join(rows)


def _is_redone(event: Event, position: Event) -> bool:
    if event["kind"] in ("epoch", "unvalidated"):
        return bool(event["epoch"] >= position["epoch"])
    return bool(event.get("images_seen", 0) > position["images_seen"])
