"""SGD with momentum, as in the 2018 recipe."""

from typing import Any

from torch import nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import parameter_groups


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [optim.SGD(parameter_groups(model, config), **options(config, world))]


def options(config: TrainConfig, world: World) -> dict[str, Any]:
    """Returns the keyword arguments of torch's SGD."""
    # The fused kernel skips an overflowed step by itself. On a CPU it takes twice as long.
    fused = world.device.is_gpu or config.scales_loss(world.machines)
    return {"momentum": config.momentum, "nesterov": config.nesterov, "fused": fused}
