"""Every batch that one rank will need from here to the end of the run, in order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from imagenet18.recipe.schedule import DataPhase, Epoch
from imagenet18.recipe.settings import Settings
from training.data.orders import (
    Order,
    Protocol,
    ValidationOrder,
    training_orders,
    validation_orders,
)
from training.data.source import Dataset, Part
from training.validation import all_sizes
from training.world import World

_SHORT_EPOCH_BATCHES = 11


@dataclass(frozen=True)
class Leg:
    """One epoch: its steps, as positions in the shuffled images, and then its validation."""

    epoch: Epoch
    starts: range
    protocol: Protocol
    validation: list[ValidationOrder]


def plan_legs(
    epochs: tuple[Epoch, ...], images_done: int, dataset: Dataset, settings: Settings, world: World
) -> list[Leg]:
    """`images_done` is how far the first of `epochs` has already got."""
    validation: dict[DataPhase, list[ValidationOrder]] = {}
    legs: list[Leg] = []
    for epoch in epochs:
        protocol = Protocol.of(epoch.data, settings)
        if epoch.data not in validation:
            validation[epoch.data] = _my_validation(epoch.data, protocol, dataset, settings, world)
        end = dataset.count("train")
        if settings.short_epoch:
            end = min(end, _SHORT_EPOCH_BATCHES * epoch.global_batch)
        starts = range(0 if legs else images_done, end, epoch.global_batch)
        legs.append(Leg(epoch, starts, protocol, validation[epoch.data]))
    return legs


def all_orders(legs: list[Leg], images: int, rank: int, settings: Settings) -> Iterator[Order]:
    for leg in legs:
        yield from training_orders(leg.epoch, images, leg.starts, rank, settings)
        yield from leg.validation


def _my_validation(
    phase: DataPhase, protocol: Protocol, dataset: Dataset, settings: Settings, world: World
) -> list[ValidationOrder]:
    part: Part = ("validation", phase.valdir)
    count = dataset.count("validation")
    sizes = all_sizes(dataset.parts[part], world) if protocol.rect else None
    largest = min(protocol.batch, math.ceil(count / world.size))
    if settings.micro_batch:  # with no gradients to keep, twice as many fit
        largest = min(largest, 2 * settings.micro_batch)
    mine = validation_orders(part, count, sizes, protocol, largest)[world.rank :: world.size]
    return mine[:_SHORT_EPOCH_BATCHES] if settings.short_epoch else mine
