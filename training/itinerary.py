"""Every batch that one rank will need from here to the end of the run, in order."""

import math
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from imagenet18.recipe.schedule import DataPhase, Epoch
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, Settings
from training.data.loader import Batch, batch_bytes, load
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

_MOST_WORKERS = 12


@dataclass(frozen=True)
class Leg:
    """One epoch: its steps, as positions in the shuffled images, and then its validation."""

    epoch: Epoch
    starts: range
    protocol: Protocol
    validation: list[ValidationOrder] | None  # None if this epoch has none, on any rank
    opens_phase: bool
    closes_phase: bool


def plan_legs(
    epochs: tuple[Epoch, ...], images_done: int, dataset: Dataset, settings: Settings, world: World
) -> list[Leg]:
    """`images_done` is how far the first of `epochs` has already got."""
    validation: dict[DataPhase, list[ValidationOrder]] = {}
    legs: list[Leg] = []
    for epoch, following in zip(epochs, [*epochs[1:], None], strict=True):
        protocol = Protocol.of(epoch.data, settings)
        if opens := epoch.data not in validation:
            validation[epoch.data] = _my_validation(epoch.data, protocol, dataset, settings, world)
        end = dataset.count("train")
        if settings.short_epoch:
            end = min(end, SHORT_EPOCH_BATCHES * epoch.global_batch)
        starts = range(0 if legs else images_done, end, epoch.global_batch)
        validated = not following or (epoch.number + 1) % settings.val_every == 0
        closes = not following or following.data != epoch.data
        orders = validation[epoch.data] if validated else None
        legs.append(Leg(epoch, starts, protocol, orders, opens_phase=opens, closes_phase=closes))
    return legs


def batches_of(
    legs: list[Leg], dataset: Dataset, settings: Settings, world: World
) -> Generator[Batch, None, None]:
    images = dataset.count("train")

    def orders() -> Iterator[Order]:
        for leg in legs:
            yield from training_orders(leg.epoch, images, leg.starts, world.rank, settings)
            yield from leg.validation or []

    usual = max(_training_bytes(leg.epoch) for leg in legs)
    largest = max([usual, *(batch_bytes(order) for leg in legs for order in leg.validation or [])])
    workers = _default_workers(world) if settings.workers is None else settings.workers
    return load(dataset.parts, orders(), workers, usual, largest)


def _training_bytes(epoch: Epoch) -> int:
    """Of one image more than the even share, which the passes of a short last batch can come to."""
    return (math.ceil(epoch.batch / epoch.passes) + 1) * epoch.data.size**2 * 3


def _default_workers(world: World) -> int:
    """On a CPU the model needs the cores, and one worker keeps up with it."""
    spare_cores = (os.cpu_count() or 1) // world.local_size - 1
    return max(1, min(spare_cores, _MOST_WORKERS)) if world.device.is_gpu else 1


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
    return mine[:SHORT_EPOCH_BATCHES] if settings.short_epoch else mine
