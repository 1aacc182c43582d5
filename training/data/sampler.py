"""Plans one rank's batches to the end of the run, and starts the loader and its cache on them."""

import math
import os
import sys
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from imagenet18.recipe.schedule import DataPhase, Epoch, validated_epochs
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, TrainConfig
from imagenet18.text import amount
from training.data import loader
from training.data.batches import BatchSpec, EvalConfig, EvalSpec, eval_specs, train_specs
from training.data.loader import Batch, batch_bytes, load, most_workers
from training.data.packed import PackedImages
from training.data.source import Dataset, Part
from training.distributed.world import World
from training.validation import all_sizes

_MOST_WORKERS = 23  # a p5 has 24 vCPUs for each GPU

_SHARE_OF_ROOM = 0.6  # the rest is for the pack's own pages, the batches and the model
_LEAST_USES = 2


@dataclass(frozen=True)
class EpochPlan:
    """One epoch: its steps, as positions in the shuffled images, and then its validation."""

    epoch: Epoch
    starts: range
    eval_config: EvalConfig
    validation: list[EvalSpec] | None  # None if this epoch has none, on any rank
    opens_phase: bool
    closes_phase: bool


def plan_epochs(
    epochs: tuple[Epoch, ...], images_done: int, dataset: Dataset, config: TrainConfig, world: World
) -> list[EpochPlan]:
    """Plans each epoch. `images_done` is how far the first of `epochs` has already got."""
    validation: dict[DataPhase, list[EvalSpec]] = {}
    plans: list[EpochPlan] = []
    validated = validated_epochs(epochs, config.val_every)
    for epoch, following in zip(epochs, [*epochs[1:], None], strict=True):
        eval_config = EvalConfig.of(epoch.data, config)
        opens = epoch.data not in validation or epoch.frozen != plans[-1].epoch.frozen
        if epoch.data not in validation:
            validation[epoch.data] = _my_validation(epoch.data, eval_config, dataset, config, world)
        end = dataset.count("train")
        if config.short_epoch:
            end = min(end, SHORT_EPOCH_BATCHES * epoch.global_batch)
        starts = range(0 if plans else images_done, end, epoch.global_batch)
        closes = not following or following.data != epoch.data
        specs = validation[epoch.data] if epoch.number in validated else None
        plans.append(
            EpochPlan(epoch, starts, eval_config, specs, opens_phase=opens, closes_phase=closes)
        )
    return plans


def load_batches(
    plans: list[EpochPlan], dataset: Dataset, config: TrainConfig, world: World
) -> Generator[Batch, None, None]:
    images = dataset.count("train")

    def specs() -> Iterator[BatchSpec]:
        for plan in plans:
            yield from train_specs(plan.epoch, images, plan.starts, world.rank, config)
            yield from plan.validation or []

    usual = max(_training_bytes(plan.epoch) for plan in plans)
    largest = max([usual, *(batch_bytes(spec) for plan in plans for spec in plan.validation or [])])
    workers = _default_workers(world, usual) if config.workers is None else config.workers
    return load(dataset.parts, specs(), workers, usual, largest)


def _training_bytes(epoch: Epoch) -> int:
    """Returns the size of the largest pass. In a short last batch it can have one more image."""
    return (math.ceil(epoch.batch / epoch.passes) + 1) * epoch.data.size**2 * 3


def _default_workers(world: World, batch_size: int) -> int:
    """`batch_size` is in bytes. On a CPU the model needs the cores, and one worker keeps up."""
    if not world.device.is_gpu:
        return 1
    spare_cores = world.device.cores // world.local_size - 1
    fitting = most_workers(batch_size, loader.shared_room() // world.local_size // 2)
    return max(1, min(spare_cores, fitting, _MOST_WORKERS))


def _my_validation(
    phase: DataPhase, eval_config: EvalConfig, dataset: Dataset, config: TrainConfig, world: World
) -> list[EvalSpec]:
    part: Part = ("validation", phase.valdir)
    count = dataset.count("validation")
    sizes = all_sizes(dataset.parts[part], world) if eval_config.rect else None
    largest = min(eval_config.batch, math.ceil(count / world.size))
    if config.micro_batch:  # with no gradients to keep, twice as many fit
        largest = min(largest, 2 * config.micro_batch)
    mine = eval_specs(part, count, sizes, eval_config, largest)[world.rank :: world.size]
    return mine[:SHORT_EPOCH_BATCHES] if config.short_epoch else mine


def keep_decoded(dataset: Dataset, epochs: tuple[Epoch, ...], wish: str, world: World) -> list[str]:
    """Sets up the cache, and returns notes on it. A batch's pixels are the same either way."""
    uses = Counter(dataset.parts["train", epoch.data.trndir] for epoch in epochs if dataset.packed)
    if wish == "off" or not uses or sys.platform != "linux":
        return []
    leader = world.local_rank == 0
    room = loader.shared_room() * _SHARE_OF_ROOM
    notes = []
    for number, (images, count) in enumerate(uses.items()):
        if not isinstance(images, PackedImages) or not images.needs_decoding:
            continue
        # The ranks of a node share a launcher, and so its process id.
        owner = os.getppid() if world.size > 1 else os.getpid()
        path = loader.SHARED_FOLDER / f"imagenet18-{owner}-{number}"
        size = images.decoded_bytes
        # With a global shuffle, a node meets only its share of the images in each epoch.
        pays = wish == "on" or count >= _LEAST_USES * world.machines
        if leader:
            path.unlink(missing_ok=True)
            if pays and size <= room:
                room -= size
                path.touch(mode=0o600, exist_ok=False)
                os.truncate(path, size)
        world.barrier()
        if kept := path.exists():
            images.keep_decoded_in(path)
        world.barrier()
        if leader:
            path.unlink(missing_ok=True)
        why = "there is no room for" if pays else "too few epochs would reuse"
        pixels = f"{amount(size)} of pixels"
        if kept:
            verdict = f"stay decoded in memory: {pixels}"
        else:
            verdict = f"are decoded each time: {why} {pixels}"
        notes.append(f"The images of {images.name} {verdict}")
    return notes
