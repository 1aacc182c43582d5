"""Measures all-reduce times for each ring mode and compression, and the speed of each link."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

from imagenet18.errors import UsageError
from imagenet18.formats.heartbeat import Stage
from imagenet18.recipe.rings import links, machine_orders
from imagenet18.recipe.settings import COMPRESSIONS
from training.distributed.gradients import Groups, MeanReducer, ring_groups
from training.trainer import Trainer

# Of fp32 gradients. The last is one bucket, the size that training sends.
_BYTES = (4 << 10, 256 << 10, 4 << 20, 25 << 20)
_LINK_BYTES = 16 << 20
_REPEATS = 5


def bench_network(trainer: Trainer) -> bool:
    """Returns False if it was stopped."""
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
            for size in _BYTES:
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
