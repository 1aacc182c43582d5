"""AdamW, with `momentum` as beta1."""

from typing import Any

from torch import nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import is_graphed, parameter_groups


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [create(parameter_groups(model, config), config, world)]


def create(
    groups: list[dict[str, Any]], config: TrainConfig, world: World, beta2: float = 0.999
) -> optim.Optimizer:
    betas = config.momentum, beta2
    adamw = optim.AdamW(groups, betas=betas, fused=True, capturable=is_graphed(config, world))
    adamw._warned_capturable_if_run_uncaptured = True  # the graph's check must run it eagerly
    return adamw
