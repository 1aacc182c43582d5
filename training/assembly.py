"""Puts a trainer together from a request, and runs it."""

import os
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from imagenet18 import __version__
from imagenet18.errors import UsageError
from imagenet18.formats.beat import Pulse
from imagenet18.formats.job import SPARE_FOLDER
from imagenet18.recipe.rings import STRIPING_ENV
from imagenet18.recipe.settings import Settings, combine
from training.caching import keep_decoded
from training.data.datasets import open_for_training
from training.data.source import Dataset
from training.device import choose_device
from training.itinerary import batches_of, plan_legs
from training.journal import Journal
from training.keeper import Keeper, Position
from training.learner import Learner
from training.model import build_model
from training.request import Request
from training.trainer import Reason, Trainer
from training.world import World


def train(request: Request, should_stop: Callable[[], bool], pulse: Pulse) -> Reason:
    device = choose_device(request.flags.get("device"), int(os.environ.get("LOCAL_RANK", 0)))
    settings = combine(request.schedule.trainer, request.flags, on_gpu=device.is_gpu)
    device.check_precision(settings.precision, min(epoch.data.size for epoch in request.epochs))
    dataset = open_for_training(request.data, request.epochs)
    if settings.striped:
        os.environ.update(STRIPING_ENV | dict(os.environ))
    elif settings.bench == "network":  # its plain rows must be what plain training gets
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    world = World.join(device, settings.dist_backend, settings.dist_url)
    _check_same_data(dataset, world)

    trainer = _assemble(request, settings, dataset, world, should_stop, pulse)
    _announce(trainer, request, dataset)
    if settings.bench:
        from training.bench import bench

        reason = bench(trainer, request, dataset)
    elif settings.evaluate:
        reason = _evaluate(trainer, request, dataset)
    else:
        reason = _run(trainer, request, dataset)
    world.leave()
    return reason


def _assemble(
    request: Request,
    settings: Settings,
    dataset: Dataset,
    world: World,
    should_stop: Callable[[], bool],
    pulse: Pulse,
) -> Trainer:
    logdir = Path(settings.logdir).expanduser()
    writers = {0: logdir}
    if settings.spare:
        writers[world.local_size] = logdir / SPARE_FOLDER  # node 1's first rank
    folder = writers.get(world.rank)
    journal = Journal(folder, aloud=world.rank % world.local_size == 0)
    torch.manual_seed(settings.seed)
    model = build_model(settings.arch, len(dataset.classes), settings.init_bn0, settings.blurpool)
    learner = Learner(model, settings, world)
    keeper = Keeper(learner, world, _identity(request, settings, dataset), logdir, folder)
    source = (keeper.newest_checkpoint() if settings.auto_resume else None) or settings.resume
    restored = keeper.restore(source, only_to_score=settings.evaluate) if source else None
    return Trainer(
        settings=settings,
        world=world,
        learner=learner,
        keeper=keeper,
        journal=journal,
        position=restored or Position(epoch=settings.start_epoch),
        train_images=dataset.count("train"),
        val_images=dataset.count("validation"),
        target_top5=_target(request, settings, dataset),
        should_stop=should_stop,
        pulse=pulse,
    )


def _run(trainer: Trainer, request: Request, dataset: Dataset) -> Reason:
    settings = trainer.settings
    world = trainer.world
    position = trainer.position
    remaining = request.epochs[position.epoch :] or request.epochs[-1:]
    for message in keep_decoded(dataset, remaining, settings.cache, world):
        trainer.journal.record("note", message=message)
    legs = plan_legs(remaining, position.images_done, dataset, settings, world)
    with closing(batches_of(legs, dataset, settings, world)) as batches:
        return trainer.run(legs, batches)


def _evaluate(trainer: Trainer, request: Request, dataset: Dataset) -> Reason:
    """By the protocol of the epoch that the weights come from; the last, for a stranger's."""
    settings = trainer.settings
    world = trainer.world
    position = trainer.position
    number = min(position.epoch, len(request.epochs))
    epoch = request.epochs[number if position.images_done else number - 1]
    leg = replace(plan_legs((epoch,), 0, dataset, settings, world)[0], starts=range(0))
    with closing(batches_of([leg], dataset, settings, world)) as batches:
        return "completed" if trainer.validate(leg, batches) else "stopped"


def _check_same_data(dataset: Dataset, world: World) -> None:
    """Ranks that count their images differently would hang at the end of the first epoch."""
    names = zlib.crc32("\n".join(dataset.classes).encode(errors="replace"))
    mine = [dataset.count("train"), dataset.count("validation"), names]
    everyone = world.gather(torch.tensor(mine, device=world.device.target)).tolist()
    if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        raise UsageError(
            f"rank {odd[0]} sees other classes or another number of images than rank 0",
            "give every node the same copy of the data",
        )


def _identity(request: Request, settings: Settings, dataset: Dataset) -> dict[str, Any]:
    labels = next(images.labels for (split, _), images in dataset.parts.items() if split == "train")
    return {
        "arch": settings.arch,
        "blurpool": settings.blurpool,
        "classes": dataset.classes,
        "train_images": dataset.count("train"),
        "val_images": dataset.count("validation"),
        "labels_checksum": zlib.crc32(labels.tobytes()),
        "seed": settings.seed,
        "phases": request.schedule.written["phases"],
        "epochs": len(request.epochs),
    }


def _target(request: Request, settings: Settings, dataset: Dataset) -> float | None:
    """A schedule's target is about ImageNet. An easier dataset would pass it half-trained."""
    if settings.no_early_stop:
        return None
    applies = dataset.is_full_imagenet and not settings.short_epoch
    return settings.target_top5 or (request.schedule.target_top5 if applies else None)


def _announce(trainer: Trainer, request: Request, dataset: Dataset) -> None:
    settings = trainer.settings
    world = trainer.world
    trainer.journal.record(
        "start",
        name=settings.name,
        arch=settings.arch,
        precision=settings.precision,
        compress=trainer.learner.compression,
        device=world.device.name,
        machines=world.machines,
        world=world.size,
        data=request.data,
        classes=len(dataset.classes),
        class_names=dataset.classes,
        train_images=trainer.train_images,
        val_images=trainer.val_images,
        full_imagenet=dataset.is_full_imagenet,
        epochs=len(request.epochs),
        position=asdict(trainer.position),
        target_top5=trainer.target_top5,
        settings=asdict(settings),
        versions={"imagenet18": __version__, "torch": str(torch.__version__)},
    )
    for message in (*request.schedule.warnings, *dataset.warnings, *trainer.keeper.warnings):
        trainer.journal.record("warning", message=message)
