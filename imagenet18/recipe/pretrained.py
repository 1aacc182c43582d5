"""What pretrained weights decide about a run's settings."""

from collections.abc import Mapping
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import FINETUNE
from imagenet18.recipe.schedule import Schedule
from imagenet18.recipe.settings import TrainConfig


def with_weights(
    flags: dict[str, Any], about: Mapping[str, Any], schedule: Schedule
) -> dict[str, Any]:
    """Adds to the flags what `about` says of the weights. Only `finetune` takes their size."""
    theirs = {key: about[key] for key in ("arch", "blurpool")}
    theirs |= {key: tuple(about[key]) for key in ("mean", "std")}
    if schedule.name == FINETUNE and (
        about["fixed_size"] or about["size"] != schedule.data[-1].size
    ):
        theirs["size"] = about["size"]
    return theirs | flags


def check_frozen(config: TrainConfig) -> None:
    if config.freeze_epochs and not (config.pretrained or config.resume or config.bench):
        raise UsageError(
            "the first epochs train only the head, and the rest of the model would be random",
            "add the trainer flag --pretrained NAME|FILE, or --freeze-epochs 0",
        )
