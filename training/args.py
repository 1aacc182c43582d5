"""Parses the trainer's command line. Imports no torch, so that a node is checked quickly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.schedule import Epoch, Schedule
from imagenet18.recipe.settings import TrainConfig, check_frozen, override

GPU_INDEX_VARIABLE = "IMAGENET18_GPU_INDEX"  # set if it is not the local rank


@dataclass(frozen=True)
class TrainArgs:
    data: str
    flags: dict[str, Any]
    arch: str
    schedule: Schedule
    epochs: tuple[Epoch, ...]

    @property
    def compiles(self) -> bool:
        return bool((self.schedule.trainer | self.flags).get("compile"))


def parse_args(argv: Sequence[str], world: int) -> TrainArgs:
    flags, words = parse_flags(argv)
    if flags.get("synthetic_data"):
        words = ["synthetic"]
    if len(words) != 1:
        raise UsageError(
            f"the trainer takes one DATA, and was given {len(words)}",
            "name a dataset's folder, `demo` or `synthetic`; see --help",
        )
    return make_args(words[0], flags, world)


def make_args(
    data: str, flags: dict[str, Any], world: int, images: int | None = None, extensions: int = 0
) -> TrainArgs:
    """`images` is the training set's size, once known. `extensions` counts those begun so far."""
    schedule = schedule_from_flags(flags, default_schedule(data, world, flags))
    config = TrainConfig(**override(schedule.trainer, flags))
    check_frozen(config)
    return TrainArgs(
        data, flags, config.arch, *apply_config(schedule, config, world, images, extensions)
    )
