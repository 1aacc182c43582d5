"""Builds an optimiser by name.

To add one, add NAME.py here with a function `build(model, config, world)` that returns a list of
torch optimisers which together cover the model's parameters. `training.engine.optimizer` sets
their learning rate and momentum, skips overflowed steps, and saves their state.
"""

import importlib
from typing import Any

from torch import nn
from torch.optim import Optimizer

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def build_optimizers(model: nn.Module, config: TrainConfig, world: World) -> list[Optimizer]:
    module = importlib.import_module(f"{__name__}.{config.optimizer}")
    return list(module.build(model, config, world))


def parameter_groups(model: nn.Module, config: TrainConfig) -> list[dict[str, Any]]:
    """Groups parameters by weight decay. `no_bn_wd` spares normalisation layers, not biases."""
    norms = [m for m in model.modules() if config.no_bn_wd and isinstance(m, _NORMS)]
    spared = {parameter for norm in norms for parameter in norm.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p in spared], "weight_decay": 0.0},
        {"params": [p for p in trained if p not in spared], "weight_decay": config.weight_decay},
    ]
    return [group for group in groups if group["params"]]
