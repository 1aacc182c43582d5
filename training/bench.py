"""Measures a fleet's steps or its network, in place of training, and writes events."""

import io
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from imagenet18.errors import UsageError
from imagenet18.formats.states import HeartbeatWriter, Stage
from imagenet18.recipe.rings import links, machine_orders
from imagenet18.recipe.schedule import Epoch, phase_starts
from imagenet18.recipe.settings import COMPRESSIONS
from training.args import TrainArgs, parse_args
from training.build import set_up
from training.data.generated import open_jpegs, open_synthetic
from training.data.sampler import EpochPlan, load_batches, plan_epochs
from training.data.source import Dataset
from training.distributed.gradients import Groups, MeanReducer, ring_groups
from training.engine.compiling import Call, call_model, compile_call
from training.models import build_model
from training.run import Reason, StoppedError
from training.trainer import Trainer

_ROUNDS = 3  # after one to warm up; the loops take turns, so that all meet the same noise
_GPU_PASSES, _CPU_PASSES = 30, 4  # in a round
_JPEG_ROUNDS = 10  # as one, which far outlasts the batches that the loader has ready
# Of fp32 gradients. The last is one bucket, the size that training sends.
_ALL_REDUCE_BYTES = (4 << 10, 256 << 10, 4 << 20, 25 << 20)
_LINK_BYTES = 16 << 20
_REPEATS = 5
_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 6, 4, 200  # for each size
_MOST_CPU_PIXELS = 64 * 128**2  # in a pass; a CPU is no faster with more


def bench(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> Reason:
    if trainer.config.bench == "step":
        finished = bench_step(trainer, args.epochs, dataset)
    else:
        finished = bench_network(trainer)
    reason: Reason = "completed" if finished else "stopped"
    trainer.events.record("end", reason=reason, elapsed=trainer.elapsed)
    return reason


def bench_step(trainer: Trainer, epochs: tuple[Epoch, ...], dataset: Dataset) -> bool:
    """Times each phase's real loop beside plain PyTorch ones. Returns False if it was stopped."""
    config, world = trainer.config, trainer.world
    classes = len(dataset.classes)
    peers = {"plain": _PlainLoop(trainer, classes, call_model)}
    # On a CPU, or in a quick trial, compiling would take far longer than all the rest.
    if config.compile or (world.device.is_gpu and not config.short_epoch):
        peers["compiled"] = _PlainLoop(trainer, classes, compile_call(split=False))
    try:
        for epoch in phase_starts(epochs):
            _bench_phase(trainer, epoch, dataset, peers)
    except StoppedError:
        return False
    return True


def _bench_phase(
    trainer: Trainer, epoch: Epoch, dataset: Dataset, peers: dict[str, "_PlainLoop"]
) -> None:
    config, world = trainer.config, trainer.world
    passes = _GPU_PASSES if world.device.is_gpu else _CPU_PASSES
    steps = max(1, passes // epoch.passes)
    # Epochs of just these steps: shuffling a million images for so few would swamp them.
    images = steps * epoch.global_batch
    noise = open_synthetic(dataset.parts, images, len(dataset.classes))
    plan = _plan(trainer, epoch, noise)
    trainer.capture_graph(plan)
    rounds = []
    with closing(load_batches([plan] * (1 + _ROUNDS), noise, config, world)) as batches:
        for number in range(1 + _ROUNDS):
            trainer.engine_seconds = 0
            ours = _seconds(trainer, plan, batches)
            theirs = {
                name: peer.seconds(epoch, steps if number else 3) for name, peer in peers.items()
            }
            rounds.append(theirs | {"ours": ours, "overhead": 1 - trainer.engine_seconds / ours})
    found = {key: median(each[key] for each in rounds[1:]) for key in rounds[0]}
    trainer.events.record(
        "speed",
        size=epoch.data.size,
        batch=epoch.batch,
        machines=world.machines,
        world=world.size,
        images_per_second=images / found["ours"],
        jpeg_images_per_second=_speed_on_jpegs(trainer, epoch, dataset, images),
        plain_images_per_second=images / found["plain"],
        compiled_images_per_second=images / found["compiled"] if "compiled" in found else None,
        # A GPU works while the host does other things, so there this cannot be told apart.
        overhead=None if world.device.is_gpu else found["overhead"],
    )


def _speed_on_jpegs(trainer: Trainer, epoch: Epoch, dataset: Dataset, images: int) -> float:
    """Trains on images that the loader must decode and crop, once its workers have started."""
    images *= _JPEG_ROUNDS if trainer.world.device.is_gpu else 1
    jpegs = open_jpegs(dataset.parts, images, len(dataset.classes))
    plan = _plan(trainer, epoch, jpegs)
    first = replace(plan, starts=plan.starts[:1])
    with closing(load_batches([first, plan], jpegs, trainer.config, trainer.world)) as batches:
        _seconds(trainer, first, batches)
        return images / _seconds(trainer, plan, batches)


def _plan(trainer: Trainer, epoch: Epoch, dataset: Dataset) -> EpochPlan:
    trainer.train_images = dataset.count("train")
    (plan,) = plan_epochs((epoch,), 0, dataset, trainer.config, trainer.world)
    every_step = range(0, trainer.train_images, epoch.global_batch)  # also with --short-epoch
    return replace(plan, starts=every_step, validation=None)


def _seconds(trainer: Trainer, plan: EpochPlan, batches: Any) -> float:
    began = time.perf_counter()
    if not trainer.train(plan, batches):
        raise StoppedError
    return time.perf_counter() - began


class _PlainLoop:
    """A mixed-precision SGD loop at its best: channels-last, and never waiting for the device.

    It trains on one batch that stays on the device.
    """

    def __init__(self, trainer: Trainer, classes: int, call: Call) -> None:
        self._trainer = trainer
        self._classes = classes
        self._call = call
        config, device = trainer.config, trainer.world.device
        model = build_model(config.arch, classes, blurpool=config.blurpool).to(device.target)
        self._model: Any = DistributedDataParallel(model) if trainer.world.size > 1 else model
        self._optimizer = torch.optim.SGD(
            model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4, fused=device.is_gpu
        )
        self._scaler = torch.amp.GradScaler(
            device.target.type, 1024, enabled=config.precision == "fp16"
        )

    def seconds(self, epoch: Epoch, steps: int) -> float:
        trainer = self._trainer
        device = self._trainer.world.device
        size = epoch.data.size
        images = torch.randn(epoch.batch, size, size, 3, device=device.target).permute(0, 3, 1, 2)
        labels = torch.arange(epoch.batch, device=device.target) % self._classes
        passes = [
            (inputs.clone(), targets)
            for inputs, targets in zip(
                images.tensor_split(epoch.passes), labels.tensor_split(epoch.passes), strict=True
            )
        ]
        device.autotune(True)
        device.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            trainer.heartbeat.next_round(trainer.state.steps, warming_up=True)
            trainer.heartbeat.beat(Stage.COMPUTING)
            for number, (inputs, targets) in enumerate(passes, 1):
                alone = number < len(passes) and trainer.world.size > 1
                with self._model.no_sync() if alone else nullcontext():
                    with device.autocast(trainer.config.precision):
                        logits = self._call(self._model, inputs)
                        loss = torch.nn.functional.cross_entropy(logits, targets)
                    self._scaler.scale(loss / len(passes)).backward()  # type: ignore[no-untyped-call]
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
        device.synchronize()
        return time.perf_counter() - began


def bench_network(trainer: Trainer) -> bool:
    """Times all-reduces in each mode, and each link. Returns False if it was stopped."""
    world = trainer.world
    if world.size == 1:
        raise UsageError("one process has no network to measure", "give --machines 2 or more")
    modes: dict[str, Groups] = {"recipe": [None]}
    try:
        modes |= {"striped": ring_groups(world)} if world.machines > 1 else {}
    except UsageError as error:
        trainer.events.record("warning", message=f"stripes are left out: {error.problem}")
    one = torch.ones(1, device=world.device.target)
    for rings, groups in modes.items():
        for compress in COMPRESSIONS:
            if world.all_reduce(one * trainer.should_stop()).item():
                return False
            for size in _ALL_REDUCE_BYTES:
                reducer = MeanReducer(world, compress, groups, one)
                gradients = torch.randn(size // 4, device=world.device.target)
                seconds = _time(trainer, partial(_reduce, reducer, gradients))
                bus = 2 * (world.size - 1) / world.size * size * 8 / 1e9 / seconds
                trainer.events.record(
                    "allreduce",
                    rings=rings,
                    compress=compress,
                    bytes=size,
                    seconds=seconds,
                    bus_gbit=bus,
                )
    hops = {hop for order in machine_orders(world.machines) for hop in links(order)}
    for sender, receiver in sorted(hops):
        seconds = _time(trainer, partial(_send, trainer, sender, receiver), repeats=2)
        gbit = _LINK_BYTES * 8 / 1e9 / seconds
        trainer.events.record("link", sender=sender, receiver=receiver, gbit=gbit)
    return True


def _reduce(reducer: MeanReducer, gradients: torch.Tensor) -> None:
    reducer.reduce(gradients, 0, [len(gradients)]).wait()
    reducer.commit(gradients.new_zeros(1))


def _send(trainer: Trainer, sender: int, receiver: int) -> None:
    world = trainer.world
    source, target = sender * world.local_size, receiver * world.local_size
    if world.rank in (source, target):
        payload = torch.empty(_LINK_BYTES, dtype=torch.uint8, device=world.device.target)
        if world.rank == source:
            dist.send(payload, target)
        else:
            dist.recv(payload, source)


def _time(trainer: Trainer, action: Callable[[], None], repeats: int = _REPEATS) -> float:
    """Returns the median time of the slowest rank, after one run to warm up."""
    world, samples = trainer.world, []
    trainer.heartbeat.next_round(0, warming_up=True)
    trainer.heartbeat.beat(Stage.WAITING)
    for _ in range(1 + repeats):
        ready = world.all_reduce(torch.zeros(1))
        ready.item()
        began = time.perf_counter()
        action()
        ready.item()  # on a GPU, this waits for the work before it
        samples.append(time.perf_counter() - began)
    slowest = world.all_gather(torch.tensor(samples[1:], device=world.device.target)).amax(dim=0)
    return float(median(slowest.tolist()))


def time_steps(argv: list[str], batches: list[tuple[int, int]]) -> dict[str, Any]:
    """Times a few steps at each image size, in one process, for an estimate.

    `argv` are the trainer's flags, and `batches` each size with the images in its pass.
    """
    with TemporaryDirectory() as logdir, redirect_stdout(io.StringIO()):  # the trainer's log
        args = parse_args(["synthetic", *argv, "--logdir", logdir], world=1)
        trainer, args, dataset = set_up(args, lambda: False, HeartbeatWriter())
        speeds = []
        for size, batch in batches:
            if not trainer.world.device.is_gpu:
                batch = min(batch, max(8, _MOST_CPU_PIXELS // size**2))
            epoch = next(each for each in args.epochs if each.data.size == size)
            seconds = _step_seconds(trainer, replace(epoch, batch=batch, passes=1), dataset)
            speeds.append({"size": size, "batch": batch, "images_per_second": batch / seconds})
        trainer.world.leave()
    return {"speeds": speeds}


def _step_seconds(trainer: Trainer, epoch: Epoch, dataset: Dataset) -> float:
    """Returns the median of the later half of the steps, since the first ones are slow."""
    trainer.train_images = epoch.batch
    dataset = open_synthetic(dataset.parts, epoch.batch, len(dataset.classes))
    config, world = trainer.config, trainer.world
    plan = replace(plan_epochs((epoch,), 0, dataset, config, world)[0], validation=None)
    trainer.capture_graph(plan)
    times: list[float] = []
    with closing(load_batches([plan] * _MOST_STEPS, dataset, config, world)) as batches:
        while len(times) < _FEWEST_STEPS or (sum(times) < _SECONDS and len(times) < _MOST_STEPS):
            began = time.perf_counter()
            trainer.train(plan, batches)
            times.append(time.perf_counter() - began)
    return median(times[len(times) // 2 :])
