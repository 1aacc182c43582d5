"""AdamW, with `momentum` as beta1."""

from torch import nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import parameter_groups


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [optim.AdamW(parameter_groups(model, config), fused=True)]
