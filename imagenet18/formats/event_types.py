"""Reads events. Each type declares the keys that the launcher needs; see docs/formats.md."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypeVar, get_args

from pydantic import Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from imagenet18.debug import ignoring
from imagenet18.formats.events import FILE, VERSION
from imagenet18.formats.files import check_version

_IMAGENET_VAL_IMAGES = 50_000


@with_config(extra="allow")
class _Event(TypedDict):
    time: float


class Start(_Event):
    kind: Literal["start"]
    arch: str
    device: str
    data: str
    train_images: int
    full_imagenet: bool
    epochs: int
    target_top5: float | None
    position: dict[str, Any]
    extensions: NotRequired[int]
    settings: dict[str, Any]


class Phase(_Event):
    kind: Literal["phase"]
    global_batch: int


class Step(_Event):
    kind: Literal["step"]
    epoch: int
    step: int
    steps: int
    loss: float | None
    seconds: float
    data_seconds: float
    network_seconds: float
    images_per_second: float


class _EpochEnd(_Event):
    epoch: int
    size: int
    hours: float
    images_per_second: float | None


class Unvalidated(_EpochEnd):
    kind: Literal["unvalidated"]


class Validated(_EpochEnd):
    kind: Literal["epoch"]
    top1: float
    top5: float
    val_images: int
    validation: dict[str, Any]
    full_imagenet: bool
    best_top1: float | None
    best_top5: float | None
    target_top1: NotRequired[float | None]
    target_top5: NotRequired[float | None]


class ByClass(_Event):
    kind: Literal["classes"]
    epoch: int
    per_class: list[dict[str, Any]]
    confusions: list[dict[str, Any]]


class Sharpness(_Event):
    kind: Literal["sharpness"]
    sharpness: float
    sharpness_images: int
    sharpness_iterations: int
    sharpness_residual: float
    sharpness_converged: bool


class Message(_Event):
    kind: Literal["note", "warning"]
    message: str
    slow_node: NotRequired[int]


class End(_Event):
    kind: Literal["end"]
    reason: str


class Measurement(_Event):
    kind: Literal["speed", "graph", "allreduce", "link"]


Event = (
    Start
    | Phase
    | Step
    | Unvalidated
    | Validated
    | ByClass
    | Sharpness
    | Message
    | End
    | Measurement
)
E = TypeVar("E", bound=Event)


def select(events: Iterable[Any], kind: type[E]) -> list[E]:
    kinds = get_args(kind.__annotations__["kind"])
    return [event for event in events if event["kind"] in kinds]


def decode_events(lines: Iterable[bytes]) -> Iterator[Event]:
    """Skips lines that are torn, as when the trainer was killed, or of an unknown kind."""
    for line in lines:
        with ignoring(ValueError, TypeError, KeyError):
            content = json.loads(line)
            if content["version"] > VERSION:
                check_version(content, VERSION, FILE)
            yield _adapter().validate_python(upgrade(content))


def read_events(folder: Path, skip_steps: bool = False) -> Iterator[Event]:
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        yield from decode_events(line for line in file if not (skip_steps and is_step(line)))


def upgrade(event: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that 845be47's events lack. It did not record the best scores."""
    if event["kind"] != "epoch":
        return event
    on_imagenet = event["val_images"] == _IMAGENET_VAL_IMAGES
    return {"full_imagenet": on_imagenet, "best_top1": None, "best_top5": None} | event


def is_step(line: bytes) -> bool:
    """Recognises a step's line without decoding it. Nearly every line is one."""
    return b'"kind": "step"' in line


@cache
def _adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="kind")])
