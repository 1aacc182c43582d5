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
from imagenet18.formats.files import known_fields
from imagenet18.recipe.settings import Settings, combine
from training import checkpoints
from training.data.datasets import open_for_training
from training.data.loader import load
from training.data.source import Dataset
from training.device import Device, choose_device
from training.itinerary import all_orders, plan_legs
from training.journal import Journal
from training.learner import Learner
from training.model import build_model
from training.request import Request
from training.trainer import Position, Reason, Trainer
from training.world import World


def train(request: Request, should_stop: Callable[[], bool]) -> Reason:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = choose_device(request.flags.get("device"), local_rank)
    settings = combine(request.schedule.trainer, request.flags, on_gpu=device.is_gpu)
    device.check_precision(settings.precision)
    dataset = open_for_training(request.data, request.epochs)
    world = World.join(device, settings.dist_backend, settings.dist_url)
    _check_same_data(dataset, world)

    torch.manual_seed(settings.seed)
    model = build_model(settings.arch, len(dataset.classes), settings.init_bn0)
    learner = Learner(model, settings, world)
    identity = _identity(request, settings, dataset)
    position = Position(epoch=settings.start_epoch)
    if settings.resume:
        position = _resume(settings, settings.resume, identity, learner, world) or position

    logdir = Path(settings.logdir).expanduser()
    trainer = Trainer(
        settings=settings,
        world=world,
        learner=learner,
        journal=Journal(logdir if world.rank == 0 else None, aloud=local_rank == 0),
        writer=checkpoints.CheckpointWriter(logdir),
        position=position,
        identity=identity,
        train_images=dataset.count("train"),
        val_images=dataset.count("validation"),
        target_top5=_target(request, settings, dataset),
        should_stop=should_stop,
    )
    _announce(trainer, request, dataset)
    reason = _run(trainer, request, dataset)
    world.leave()
    return reason


def _run(trainer: Trainer, request: Request, dataset: Dataset) -> Reason:
    settings, world, position = trainer.settings, trainer.world, trainer.position
    if settings.evaluate:
        # The protocol of the epoch that the weights come from; the last for a stranger's.
        epoch = request.epochs[position.epoch - (position.images_done == 0)]
        legs = [replace(plan_legs((epoch,), 0, dataset, settings, world)[0], starts=range(0))]
    elif position.epoch < len(request.epochs):
        remaining = request.epochs[position.epoch :]
        legs = plan_legs(remaining, position.images_done, dataset, settings, world)
    else:
        raise UsageError(
            f"{settings.resume} has finished its schedule", "add --evaluate to score it"
        )

    orders = all_orders(legs, trainer.train_images, world.rank, settings)
    workers = _default_workers(world.device) if settings.workers is None else settings.workers
    with closing(load(dataset.parts, orders, workers, pin=world.device.is_gpu)) as batches:
        if settings.evaluate:
            return "completed" if trainer.validate(legs[0], batches) else "stopped"
        return trainer.run(legs, batches)


def _default_workers(device: Device) -> int:
    """On a CPU the model needs the cores, and one worker keeps up with it."""
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share - 1, 12)) if device.is_gpu else 1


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
    return {
        "arch": settings.arch,
        "classes": dataset.classes,
        "train_images": dataset.count("train"),
        "seed": settings.seed,
        "schedule": request.schedule.written,
        "epochs": len(request.epochs),
    }


def _resume(
    settings: Settings, path: str, identity: dict[str, Any], learner: Learner, world: World
) -> Position | None:
    """Loads a checkpoint. Bare weights have no position, and start the schedule afresh."""
    raw = world.share(checkpoints.read_file(path) if world.rank == 0 else b"")
    saved = checkpoints.decode_checkpoint(raw, path)
    continuing = "momentum" in saved and not settings.evaluate
    for key in identity if continuing else ("arch", "classes"):
        if saved.get(key, identity[key]) != identity[key]:
            raise UsageError(
                f"{path} was trained with other {key.replace('_', ' ')}: "
                f"{str(saved[key])[:200]}, not {str(identity[key])[:200]}",
                "resume with the same data and schedule, or start afresh from a final.pt",
            )
    try:
        learner.restore(saved)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UsageError(f"{path} does not fit this {settings.arch}: {detail}") from error
    if continuing and len(saved.get("statistics", [])) == world.size:
        learner.set_statistics(saved["statistics"][world.rank])
    if "position" in saved and (continuing or settings.evaluate):
        return Position(**known_fields(Position, saved["position"]))
    return None


def _target(request: Request, settings: Settings, dataset: Dataset) -> float | None:
    """A schedule's target is about ImageNet. An easier dataset would pass it half-trained."""
    if settings.no_early_stop:
        return None
    applies = dataset.is_full_imagenet and not settings.short_epoch
    return settings.target_top5 or (request.schedule.target_top5 if applies else None)


def _announce(trainer: Trainer, request: Request, dataset: Dataset) -> None:
    settings = trainer.settings
    trainer.journal.record(
        "start",
        name=settings.name,
        arch=settings.arch,
        precision=settings.precision,
        device=trainer.world.device.name,
        world=trainer.world.size,
        data=request.data,
        classes=len(dataset.classes),
        train_images=trainer.train_images,
        val_images=trainer.val_images,
        full_imagenet=dataset.is_full_imagenet,
        epochs=len(request.epochs),
        first_epoch=trainer.position.epoch,
        target_top5=trainer.target_top5,
        settings=asdict(settings),
        versions={"imagenet18": __version__, "torch": str(torch.__version__)},
    )
    for message in (*request.schedule.warnings, *dataset.warnings):
        trainer.journal.record("warning", message=message)
