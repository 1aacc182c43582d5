"""Run under torchrun, as four one-process machines. Rank 0 prints what the test asserts on."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn

from imagenet18.recipe.settings import TrainConfig
from training.devices import choose_device
from training.distributed.gradients import Reducer, ring_groups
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
        images, labels = torch.randn(12, 3, 9, 9), torch.randint(5, (12,))
        for number, part in enumerate(torch.arange(12).tensor_split(passes), 1):
            engine.forward_backward(
                images[part], labels[part], len(part) / 12, reduce=number == passes
            )
        engine.step(0.1)
    return torch.cat([parameter.detach().flatten() for parameter in engine.model.parameters()])


def drift(world, compress):
    """The error in the sum of many small equal gradients, as the loss scale moves."""
    scale, total = torch.ones(1), torch.zeros(1)
    reducer = Reducer(world, compress, [None], lambda: scale)
    for step in range(200):
        scale.fill_(2.0 ** (step % 3))
        if step == 100:
            reducer.reduce(torch.full((1,), float("inf")), 0).wait()
            reducer.commit(skipped=torch.ones(1))
        total += reducer.reduce(scale * 1.0003, 0).wait() / scale
        reducer.commit(skipped=torch.zeros(1))
    return abs(float(total) - 200 * 1.0003)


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
    found["orders"] = []
    for group in ring_groups(world):
        dist.all_gather(
            ranks := [torch.zeros(1) for _ in range(4)], torch.tensor([float(world.rank)]), group
        )
        found["orders"].append([int(rank) for rank in ranks])
    if world.rank == 0:
        print(json.dumps(found))
    world.leave()
