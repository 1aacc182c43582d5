"""Builds a trainer from its arguments, and runs it."""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from imagenet18 import __version__
from imagenet18.errors import UsageError
from imagenet18.formats.heartbeat import HeartbeatWriter
from imagenet18.formats.job import REPLICA_FOLDER, nccl_log_name
from imagenet18.paths import located
from imagenet18.recipe.epochs import few_steps_warning
from imagenet18.recipe.pretrained import with_weights
from imagenet18.recipe.rings import STRIPING_ENV
from imagenet18.recipe.settings import SMALLEST_CPU_BF16_SIZE, TrainConfig, combine, override_notes
from training.args import GPU_INDEX_VARIABLE, TrainArgs, make_args
from training.checkpoint.checkpointer import (
    Checkpointer,
    TrainState,
    newest_checkpoint,
    read_checkpoint,
)
from training.checkpoint.matching import head_names
from training.checkpoint.pretrained import load_pretrained
from training.checkpoint.weights import read_weights
from training.data.cache import keep_decoded
from training.data.datasets import open_for_training
from training.data.sampler import load_batches, plan_epochs
from training.data.source import Dataset
from training.devices import choose_device
from training.devices.base import MEAN, STD, Device
from training.distributed.transport import logging_nccl_to, read_transport, slow_transport_warning
from training.distributed.world import World
from training.engine.compiling import precompiling
from training.engine.engine import Engine
from training.metrics.events import EventWriter
from training.models import build_model
from training.sharpness import load_sample
from training.trainer import Reason, Trainer
from training.warm_up import warm_up


def train(
    args: TrainArgs,
    should_stop: Callable[[], bool],
    heartbeat: HeartbeatWriter,
    is_waiting: Callable[[], bool] = bool,
) -> Reason:
    """`is_waiting` is true until every node has its data."""
    trainer, args, dataset = set_up(args, should_stop, heartbeat, is_waiting)
    _announce(trainer, args, dataset)
    if trainer.config.bench:
        from training.bench import bench

        reason = bench(trainer, args, dataset)
    elif trainer.config.evaluate:
        reason = _evaluate(trainer, args, dataset)
    else:
        reason = _run(trainer, args, dataset)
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
    args = make_args(args.data, args.flags, world.size, dataset.count("train"))
    _check_same_data(dataset, world)
    config = _with_precision(config, smallest_size, world)
    trainer = build_trainer(args, config, dataset, world, should_stop, heartbeat)
    return trainer, _extended(args, trainer, trainer.state.extensions), dataset


def _with_precision(config: TrainConfig, smallest_size: int, world: World) -> TrainConfig:
    if config.precision != "auto":  # on a GPU, `combine` has chosen already
        return config
    fast = world.all(world.device.has_fast_bf16) and smallest_size >= SMALLEST_CPU_BF16_SIZE
    return replace(config, precision="bf16" if fast else "fp32")


def _extended(args: TrainArgs, trainer: Trainer, extensions: int) -> TrainArgs:
    return make_args(args.data, args.flags, trainer.world.size, trainer.train_images, extensions)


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
    if (local_size := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        device.bind_to_numa_node(local_size)
    uses_nccl = device.is_gpu and int(os.environ.get("WORLD_SIZE", 1)) > 1
    with logging_nccl_to(_nccl_log(config)) if uses_nccl else nullcontext():
        return World.join(device, config.dist_backend, config.dist_url)


def _nccl_log(config: TrainConfig) -> Path:
    node, local_rank = (int(os.environ.get(name, 0)) for name in ("GROUP_RANK", "LOCAL_RANK"))
    return Path(config.logdir).expanduser() / nccl_log_name(node, local_rank)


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
        classes=dataset.classes,
        train_images=dataset.count("train"),
        val_images=dataset.count("validation"),
        full_imagenet=dataset.is_full_imagenet,
        target=None if config.evaluate else _target(args, config, dataset),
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


def _run(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> Reason:
    """Runs the schedule, and after a missed target, a longer one."""
    reason = _run_schedule(trainer, args, dataset)
    while reason == "completed" and trainer.may_extend and args.schedule.decay_start:
        longer = _extended(args, trainer, trainer.state.extensions + 1)
        trainer.extend(args.schedule.decay_start, longer.schedule.epochs)
        args = longer
        _record_start(trainer, args, dataset)
        reason = _run_schedule(trainer, args, dataset)
    trainer.finish(reason)
    return reason


def _run_schedule(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> Reason:
    config = trainer.config
    world = trainer.world
    state = trainer.state
    remaining = args.epochs[state.epoch :] or args.epochs[-1:]
    for message in keep_decoded(dataset, remaining, config.cache, world):
        trainer.events.record("note", message=message)
    plans = plan_epochs(remaining, state.images_done, dataset, config, world)
    with (
        closing(load_batches(plans, dataset, config, world)) as batches,
        precompiling(remaining, len(dataset.classes), config, world),
    ):
        return trainer.run(plans, batches)


def _evaluate(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> Reason:
    """Validates as in the epoch that the weights come from, or for bare weights, the last."""
    config = trainer.config
    world = trainer.world
    state = trainer.state
    number = min(state.epoch, len(args.epochs))
    epoch = args.epochs[number if state.images_done else number - 1]
    plan = replace(plan_epochs((epoch,), 0, dataset, config, world)[0], starts=range(0))
    with closing(load_batches([plan], dataset, config, world)) as batches:
        if not trainer.validate(plan, batches):
            return "stopped"
    if not config.sharpness:
        return "completed"
    sample = load_sample(
        dataset, ("validation", epoch.data.valdir), plan.eval_config, config, world
    )
    return "completed" if trainer.measure_sharpness(sample) else "stopped"


def _check_same_data(dataset: Dataset, world: World) -> None:
    """Raises if the ranks see different datasets, which would hang them in the first epoch."""
    names = zlib.crc32("\n".join(dataset.classes).encode(errors="replace"))
    mine = [dataset.count("train"), dataset.count("validation"), names]
    everyone = world.all_gather(torch.tensor(mine, device=world.device.target)).tolist()
    if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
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


def _target(args: TrainArgs, config: TrainConfig, dataset: Dataset) -> float | None:
    """Returns the target. A schedule's own is only for ImageNet, as other data may be easier."""
    applies = dataset.is_full_imagenet and not config.short_epoch and config.metric == "top5"
    return (
        config.target_top1 or config.target_top5 or (args.schedule.target_top5 if applies else None)
    )


def _transport(trainer: Trainer) -> str | None:
    between_gpus = trainer.world.device.is_gpu and trainer.world.machines > 1
    return read_transport(_nccl_log(trainer.config)) if between_gpus else None


def _record_start(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> None:
    config = trainer.config
    world = trainer.world
    trainer.events.record(
        "start",
        name=config.name,
        arch=config.arch,
        precision=config.precision,
        compress=trainer.engine.compression,
        device=world.device.name,
        transport=_transport(trainer),
        machines=world.machines,
        world=world.size,
        data=located(args.data),  # `eval` may be run from another folder
        classes=len(dataset.classes),
        class_names=dataset.classes,
        train_images=trainer.train_images,
        val_images=trainer.val_images,
        full_imagenet=dataset.is_full_imagenet,
        epochs=len(args.epochs),
        **trainer.state.stored(),
        **{key: None if config.no_early_stop else value for key, value in trainer.targets.items()},
        settings=asdict(config),
        versions={"imagenet18": __version__, "torch": str(torch.__version__)},
    )


def _announce(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> None:
    config, transport = trainer.config, _transport(trainer)
    _record_start(trainer, args, dataset)
    notes = [*override_notes(args.schedule.trainer, args.flags), *trainer.engine.notes]
    if transport:
        notes.append(f"NCCL's transport between machines is {transport}")
    if config.cuda_graphs and not trainer.world.device.can_capture:
        notes.append("CUDA graphs need a GPU, so steps run eagerly")
    for message in notes:
        trainer.events.record("note", message=message)
    warnings = [*args.schedule.warnings, *dataset.warnings, *trainer.checkpointer.warnings]
    warnings.append(few_steps_warning(trainer.train_images, args.epochs))
    for message in filter(None, [*warnings, slow_transport_warning(transport)]):
        trainer.events.record("warning", message=message)
