"""RMSprop with momentum, and torch's alpha of 0.99."""

from torch import nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import parameter_groups


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [optim.RMSprop(parameter_groups(model, config), momentum=config.momentum)]
