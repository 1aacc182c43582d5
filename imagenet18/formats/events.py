"""events.jsonl: what the trainer did, one JSON object a line. docs/formats.md lists the keys."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imagenet18.formats.files import check_version

VERSION = 1
FILE = "events.jsonl"
TEXT_FILE = "event.log"  # the same story, less the steps, in the original trainer's words

Event = dict[str, Any]


def encode_event(kind: str, **values: Any) -> bytes:
    # JSON has no NaN, and strict readers refuse Python's spelling of it.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    event = {"version": VERSION, "kind": kind, "time": round(time.time(), 3), **finite}
    return json.dumps(event).encode() + b"\n"


def decode_events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:
            continue  # the trainer was killed in mid-line
        check_version(event, VERSION, FILE)
        yield event


def read_events(folder: Path, skip_steps: bool = False) -> Iterator[Event]:
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        yield from decode_events(line for line in file if not (skip_steps and is_step(line)))


def is_step(line: bytes) -> bool:
    """Nearly every line is one, and this is far quicker than decoding it."""
    return b'"kind": "step"' in line


@dataclass
class Progress:
    """The newest event of each kind that says where a run is."""

    latest: dict[str, Event] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        self.latest[event["kind"]] = event

    def get(self, kind: str, key: str) -> Any:
        return self.latest.get(kind, {}).get(key)

    @property
    def for_the_record(self) -> dict[str, Event]:
        return {kind: self.latest[kind] for kind in ("step", "epoch") if kind in self.latest}
