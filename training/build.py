"""Builds a trainer from its arguments, warms it up while the data arrives, and runs it."""

import gc
import os
import time
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.job import REPLICA_FOLDER
from imagenet18.formats.states import HeartbeatWriter
from imagenet18.paths import absolute
from imagenet18.recipe.catalog import with_weights
from imagenet18.recipe.rings import STRIPING_ENV
from imagenet18.recipe.settings import SMALLEST_CPU_BF16_SIZE, TrainConfig, combine
from training.args import GPU_INDEX_VARIABLE, TrainArgs, make_args
from training.checkpoint.checkpointer import (
    Checkpointer,
    TrainState,
    newest_checkpoint,
    read_checkpoint,
)
from training.checkpoint.matching import head_names
from training.checkpoint.weights import load_pretrained, read_weights
from training.data.datasets import open_for_training
from training.data.source import Dataset
from training.devices import choose_device
from training.devices.base import MEAN, STD, Device
from training.distributed.world import World, logging_nccl_to, nccl_log
from training.engine.engine import Engine
from training.events import EventWriter
from training.models import build_model
from training.optimizers import is_graphed
from training.run import Reason, Run
from training.trainer import Trainer

_USUAL_CLASSES = 1000


def train(
    args: TrainArgs,
    should_stop: Callable[[], bool],
    heartbeat: HeartbeatWriter,
    is_waiting: Callable[[], bool] = bool,
) -> Reason:
    """`is_waiting` is true until every node has its data."""
    trainer, args, dataset = set_up(args, should_stop, heartbeat, is_waiting)
    run = Run(trainer, args, dataset)
    run.announce()
    if trainer.config.bench:
        from training.bench import bench

        reason = bench(trainer, args, dataset)
    elif trainer.config.evaluate:
        reason = run.evaluate()
    else:
        reason = run.train()
    trainer.world.leave()
    return reason


def set_up(
    args: TrainArgs,
    should_stop: Callable[[], bool],
    heartbeat: HeartbeatWriter,
    is_waiting: Callable[[], bool] = bool,
) -> tuple[Trainer, TrainArgs, Dataset]:
    """Opens the data and joins the other ranks. Also returns the arguments, fitted to the data."""
    args = _describe_pretrained(args)
    index = os.environ.get(GPU_INDEX_VARIABLE, os.environ.get("LOCAL_RANK", "0"))
    device = choose_device(args.flags.get("device"), int(index))
    config = combine(args.schedule.trainer, args.flags, on_gpu=device.is_gpu)
    smallest_size = min(epoch.data.size for epoch in args.epochs)
    device.check_precision(config.precision, smallest_size)
    alone = World.unjoined(device)
    warm_up(args, _with_precision(config, smallest_size, alone), alone, is_waiting)
    while is_waiting():
        time.sleep(0.05)
    dataset = open_for_training(args.data, args.epochs)
    world = _join(device, config)
    images = dataset.count("train")
    args = make_args(args.data, args.flags, world.size, images)
    _check_same_data(dataset, world)
    config = _with_precision(config, smallest_size, world)
    trainer = build_trainer(args, config, dataset, world, should_stop, heartbeat)
    args = make_args(args.data, args.flags, world.size, images, trainer.state.extensions)
    return trainer, args, dataset


def _with_precision(config: TrainConfig, smallest_size: int, world: World) -> TrainConfig:
    if config.precision != "auto":  # on a GPU, `combine` has chosen already
        return config
    fast = world.all(world.device.has_fast_bf16) and smallest_size >= SMALLEST_CPU_BF16_SIZE
    return replace(config, precision="bf16" if fast else "fp32")


def _describe_pretrained(args: TrainArgs) -> TrainArgs:
    """Takes the model and its normalisation from the weights, unless the launcher already has."""
    if "pretrained" not in args.flags or args.flags.keys() >= {"arch", "mean", "std"}:
        return args
    weights = read_weights(args.flags["pretrained"], args.flags.get("arch"), needs_head=False)
    flags = with_weights(args.flags, weights.about, args.schedule)
    return make_args(args.data, flags, args.epochs[0].world)


def _join(device: Device, config: TrainConfig) -> World:
    """Sets up NCCL's environment, and joins the other ranks."""
    if config.striped:
        os.environ.update(STRIPING_ENV | dict(os.environ))
    # These use several communicators too. The bench's plain rows must be what training gets.
    elif config.bench == "network" or config.reduce == "adasum":
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_size > 1:
        device.bind_to_numa_node(local_size)
    uses_nccl = device.is_gpu and int(os.environ.get("WORLD_SIZE", 1)) > 1
    with logging_nccl_to(nccl_log(config.logdir)) if uses_nccl else nullcontext():
        return World.join(device, config.dist_backend, config.dist_url)


def build_trainer(
    args: TrainArgs,
    config: TrainConfig,
    dataset: Dataset,
    world: World,
    should_stop: Callable[[], bool],
    heartbeat: HeartbeatWriter,
) -> Trainer:
    logdir = Path(config.logdir).expanduser()
    writers = {0: logdir}
    if config.spare:
        writers[world.local_size] = logdir / REPLICA_FOLDER  # node 1's first rank
    folder = writers.get(world.rank)
    events = EventWriter(folder, prints=world.local_rank == 0)
    newest, warnings = newest_checkpoint(logdir, world) if config.auto_resume else (None, [])
    source = newest or config.resume
    saved = read_checkpoint(source, config.arch, world) if source else {}
    # These belong to the weights, so they need not be given again.
    mean, std = config.mean or saved.get("mean", MEAN), config.std or saved.get("std", STD)
    config = replace(
        config, mean=mean, std=std, blurpool=config.blurpool or saved.get("blurpool", False)
    )
    world.device.normalise_with(mean, std)
    engine = _build_engine(args, config, dataset, world, None if source else config.pretrained)
    identity = _identity(args, config, dataset)
    checkpointer = Checkpointer(engine, world, identity, logdir, folder, warnings)
    restored = checkpointer.restore(saved, source, config.evaluate) if source else None
    return Trainer(
        config=config,
        world=world,
        engine=engine,
        checkpointer=checkpointer,
        events=events,
        state=restored or TrainState(epoch=config.start_epoch),
        train_images=dataset.count("train"),
        should_stop=should_stop,
        heartbeat=heartbeat,
    )


def _build_engine(
    args: TrainArgs, config: TrainConfig, dataset: Dataset, world: World, pretrained: str | None
) -> Engine:
    share = config.backbone_lr_share(dataset.count("train"))
    head = head_names(config.arch) if config.freeze_epochs or share != 1 else {}
    torch.manual_seed(config.seed)
    model = build_model(config.arch, len(dataset.classes), config.init_bn0, config.blurpool)
    if pretrained:
        load_pretrained(model, pretrained, config.arch, dataset.classes, world)
    if config.freeze_epochs and not head:
        raise UsageError(
            f"{config.arch} has no head to train alone: no weights depend on the number of classes",
            "add --freeze-epochs 0",
        )
    return Engine(model, config, world, min(epoch.data.size for epoch in args.epochs), head, share)


def _check_same_data(dataset: Dataset, world: World) -> None:
    """Raises if the ranks see different datasets, which would hang them in the first epoch."""
    names = zlib.crc32("\n".join(dataset.classes).encode(errors="replace"))
    mine = [dataset.count("train"), dataset.count("validation"), names]
    everyone = world.all_gather(torch.tensor(mine, device=world.device.target)).tolist()
    odd = [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]
    if odd:
        raise UsageError(
            f"rank {odd[0]} sees other classes or another number of images than rank 0",
            "give every node the same copy of the data",
        )


def _identity(args: TrainArgs, config: TrainConfig, dataset: Dataset) -> dict[str, Any]:
    labels = next(images.labels for (split, _), images in dataset.parts.items() if split == "train")
    return {
        "arch": config.arch,
        "blurpool": config.blurpool,
        "classes": dataset.classes,
        "train_images": dataset.count("train"),
        "val_images": dataset.count("validation"),
        "labels_checksum": zlib.crc32(labels.tobytes()),
        "seed": config.seed,
        "phases": args.schedule.written["phases"],
        "epochs": args.schedule.epochs,
        "size": config.size,
        "optimizer": config.optimizer,
        "kfac_max_factor": config.kfac_max_factor if config.optimizer == "kfac" else None,
        "ema": config.ema,
        "mean": config.mean,
        "std": config.std,
        "lr": config.lr,
        "batch_size": config.batch_size,
        "freeze_epochs": config.freeze_epochs,
    }


def warm_up(
    args: TrainArgs, config: TrainConfig, world: World, is_waiting: Callable[[], bool]
) -> None:
    """Compiles, and has cuDNN search for kernels, while a rank waits for its data.

    It tries each training shape on a model that is then thrown away. `world` is not yet joined.
    """
    trains = not (config.evaluate or config.bench)
    shapes_are_known = not config.min_steps  # or the data's size decides the batch
    has_work = world.device.is_gpu or config.compile
    if not (is_waiting() and trains and shapes_are_known and has_work):
        return
    shapes = list(dict.fromkeys(epoch.pass_shape for epoch in args.epochs))
    if config.compile:  # the ranks share a cache, so each begins with another shape
        first = world.local_rank % len(shapes)
        shapes = shapes[first:] + shapes[:first]
    model = build_model(config.arch, _classes(args.data), config.init_bn0, config.blurpool)
    engine = Engine(model, config, world)
    for batch, size in shapes:
        if is_waiting():
            _try_shape(engine, batch, size, is_graphed(config, world), world)
    del engine, model
    gc.collect()


def _try_shape(engine: Engine, batch: int, size: int, graphed: bool, world: World) -> None:
    if graphed:
        engine.capture_graph(batch, size)
        return
    images = world.device.images(np.zeros((batch, size, size, 3), np.uint8))
    labels = world.device.upload(np.zeros(batch, np.int64))
    engine.forward_backward(images, labels, weight=1, reduce=False)


def _classes(data: str) -> int:
    """A pack's manifest arrives before its images."""
    path = Path(absolute(data), pack.FILE)
    manifest = pack.Manifest.decode(path.read_bytes() if path.is_file() else b"", path)
    return len(manifest.classes) if manifest else _USUAL_CLASSES
