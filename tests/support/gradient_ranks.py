"""Run under torchrun, as four one-process machines. Rank 0 prints what the test asserts on."""

import json
import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from imagenet18.recipe.settings import TrainConfig
from tests.support.engines import (
    ReplayingDevice,
    batch,
    flat_state,
    flat_weights,
    small_engine,
    take_step,
)
from training.devices import choose_device
from training.distributed.gradients import MeanReducer, ring_groups
from training.distributed.world import World
from training.engine.engine import Engine


def trained(world, passes=1, **settings):
    """It has no batch norm, so only the order of sums can differ."""
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 5, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    engine = Engine(nn.Sequential(*layers), TrainConfig(precision="fp32", **settings), world)
    torch.manual_seed(1 + world.rank)
    for _ in range(4):
        take_step(engine, torch.randn(12, 3, 9, 9), torch.randint(5, (12,)), 0.1, passes)
    return flat_weights(engine)


def drift(world, compress):
    """The error in the sum of many small equal gradients, as the loss scale moves."""
    scale, total = torch.ones(1), torch.zeros(1)
    reducer = MeanReducer(world, compress, [None], scale)
    for step in range(200):
        scale.fill_(2.0 ** (step % 3))
        if step == 100:
            reducer.reduce(torch.full((1,), float("inf")), 0, [1]).wait()
            reducer.commit(skipped=torch.ones(1))
        total += reducer.reduce(scale * 1.0003, 0, [1]).wait() / scale
        reducer.commit(skipped=torch.zeros(1))
    return abs(float(total) - 200 * 1.0003)


def muon_difference(world):
    """Every rank has the same batches, so sharing out the matrices must change nothing."""
    engines = [small_engine(each, optimizer="muon") for each in (world, World(world.device))]
    for engine in engines:
        for number in range(3):
            take_step(engine, *batch(number))
    shared, alone = map(flat_weights, engines)
    return (shared - alone).abs().max().item()


def with_graph(world, fault):
    """Only rank 2 has the fault. Returns the check, and whether training then matches eager's."""
    device = ReplayingDevice(fault if world.rank == 2 else None)
    graphed = small_engine(replace(world, device=device), compress="fp16-residual")
    eager = small_engine(world, compress="fp16-residual")
    check = graphed.capture_graph(8, 9)
    for engine in (graphed, eager):
        for number in range(2):
            engine.begin_step(0.1)
            for last in (False, True):
                engine.forward_backward(*batch(10 * world.rank + 2 * number + last), 0.5, last)
            engine.end_step()
    ours, theirs = flat_state(graphed), flat_state(eager)
    same = all(torch.equal(ours[key], theirs[key]) for key in ours)
    used = world.all_reduce(torch.tensor(int(bool(check.graphs)))).item()
    return [used, world.all(same), check.problems.get("a CUDA graph", "")[:9]]


if __name__ == "__main__":
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    world = World.join(choose_device("cpu", 0), None, "env://")
    plain = trained(world, compress="none")
    variants = {"striped": {"striped": True}, "accumulated": {"passes": 5}} | {
        name: {"compress": name, "striped": True, "passes": 2}
        for name in ("fp16", "bf16", "fp16-residual")
    }
    found = {name: float((trained(world, **v) - plain).abs().max()) for name, v in variants.items()}
    found["drift"] = [drift(world, compress) for compress in ("fp16", "fp16-residual")]
    found["muon"] = muon_difference(world)
    found["graphs"] = [with_graph(world, fault) for fault in (None, "fails")]
    found["orders"] = []
    for group in ring_groups(world):
        dist.all_gather(
            ranks := [torch.zeros(1) for _ in range(4)], torch.tensor([float(world.rank)]), group
        )
        found["orders"].append([int(rank) for rank in ranks])
    if world.rank == 0:
        print(json.dumps(found))
    world.leave()
