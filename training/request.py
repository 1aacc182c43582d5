"""What a trainer's command line asks for. No torch, so a node can be checked in a moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags
from imagenet18.recipe.schedule import Epoch, Schedule, check_start, resolve, stretch
from imagenet18.recipe.settings import parse_flags


@dataclass(frozen=True)
class Request:
    data: str
    flags: dict[str, Any]
    schedule: Schedule
    epochs: tuple[Epoch, ...]


def read_request(argv: Sequence[str], world: int) -> Request:
    flags, words = parse_flags(argv)
    if flags.get("synthetic_data"):
        words = ["synthetic"]
    if len(words) != 1:
        raise UsageError(
            f"the trainer takes one DATA, and was given {len(words)}",
            "name a dataset's folder, `demo` or `synthetic`; see --help",
        )
    schedule = schedule_from_flags(flags, default_schedule(words[0], world))
    schedule = stretch(schedule, flags.get("epochs"))
    chosen = schedule.trainer | flags
    epochs = resolve(schedule, world, chosen.get("micro_batch"), chosen.get("batches_per_pushpull"))
    check_start(schedule, chosen.get("start_epoch", 0))
    return Request(words[0], flags, schedule, epochs)
