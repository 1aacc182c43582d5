"""Applies the trainer's settings to a schedule. The plan and the trainer both call this."""

import math
from dataclasses import replace
from fractions import Fraction

from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import check_sizes
from imagenet18.recipe.schedule import (
    Epoch,
    Schedule,
    extend,
    resolve,
    scale_lr,
    stretch,
    with_size,
)
from imagenet18.recipe.settings import TrainConfig
from imagenet18.text import plural

SMALL_BATCH = 8  # batch norm needs about this many images on each rank
_SMALLEST_GLOBAL_BATCH = 16
_FEW_STEPS = 10


def apply_config(
    schedule: Schedule,
    config: TrainConfig,
    world: int,
    images: int | None = None,
    extensions: int = 0,
) -> tuple[Schedule, tuple[Epoch, ...]]:
    """Returns the schedule as the settings change it, and its epochs on `world` processes.

    `images` is the size of the training set, if that is known. `extensions` counts the times that
    the run has missed its target and gone on.
    """
    rates = [phase for phase in schedule.written["phases"] if "lr" in phase]
    if config.extensions and len(rates) < 2:
        raise UsageError(
            "--extensions goes back to where the last learning rate starts, and there is only one",
            "give the final decay a phase of its own",
        )
    schedule = reshaped(schedule, config, extensions)
    if config.start_epoch >= schedule.epochs:
        raise UsageError(f"--start-epoch is past the schedule's last epoch, {schedule.epochs - 1}")
    check_sizes(config.arch, schedule.data)
    written = schedule.first_batch(world)
    batch = config.batch_size or _fit_batch(written, config.min_steps, world, images)
    batch_scale = Fraction(batch, written)
    schedule = scale_lr(schedule, _lr_factor(schedule, config, float(batch_scale)))
    epochs = tuple(
        replace(
            epoch,
            frozen=epoch.number < config.freeze_epochs,
            warmup_steps=config.warmup_steps if epoch.number == config.freeze_epochs else 0,
        )
        for epoch in resolve(
            schedule, world, config.micro_batch, config.batches_per_pushpull, batch_scale
        )
    )
    return schedule, extend(epochs, config.extra_epochs)


def reshaped(schedule: Schedule, config: TrainConfig, extensions: int) -> Schedule:
    """Returns the schedule at its length and image sizes, which no dataset or fleet changes."""
    length = extended_length(config.epochs or schedule.epochs, extensions)
    return with_size(stretch(schedule, length), config.size)


def extended_length(planned: int, extensions: int) -> int:
    """Each extension adds a quarter of the planned epochs."""
    return planned + extensions * math.ceil(planned / 4)


def few_steps_warning(images: int, epochs: tuple[Epoch, ...]) -> str:
    widest = max(epochs, key=lambda epoch: epoch.global_batch)
    steps = widest.steps(images)
    if steps >= _FEW_STEPS or widest.global_batch <= _SMALLEST_GLOBAL_BATCH:
        return ""
    return (
        f"{images:,} images make only {plural(steps, 'step')} an epoch at a global "
        f"batch of {widest.global_batch:,}; a smaller --batch-size would learn more"
    )


def _fit_batch(batch: int, min_steps: int, world: int, images: int | None) -> int:
    smallest = max(_SMALLEST_GLOBAL_BATCH, SMALL_BATCH * world)
    while images and images < min_steps * batch and batch // 2 >= smallest:
        batch //= 2
    return batch


def _lr_factor(schedule: Schedule, config: TrainConfig, batch_scale: float) -> float:
    """Without --lr, SGD's learning rate follows the batch, and an adaptive one its square root."""
    if not config.lr:
        power = 1 if config.optimizer in ("sgd", "lars", "kfac") else 0.5
        return math.pow(batch_scale, power)
    if not schedule.peak_lr:
        raise UsageError(
            "--lr cannot scale a schedule whose learning rates are all 0", "leave it out"
        )
    return config.lr / schedule.peak_lr
