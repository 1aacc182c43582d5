"""Applies the trainer's settings to a schedule. The plan and the trainer both call this."""

from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import check_sizes
from imagenet18.recipe.schedule import Epoch, Schedule, extend, resolve, stretch, with_size
from imagenet18.recipe.settings import TrainConfig


def apply_config(
    schedule: Schedule, config: TrainConfig, world: int
) -> tuple[Schedule, tuple[Epoch, ...]]:
    """Returns the schedule as the settings change it, and its epochs on `world` processes."""
    schedule = with_size(stretch(schedule, config.epochs), config.size)
    if config.start_epoch >= schedule.epochs:
        raise UsageError(f"--start-epoch is past the schedule's last epoch, {schedule.epochs - 1}")
    check_sizes(config.arch, schedule.data)
    epochs = resolve(schedule, world, config.micro_batch, config.batches_per_pushpull)
    return schedule, extend(epochs, config.extra_epochs)
