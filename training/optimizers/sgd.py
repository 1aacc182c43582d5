"""SGD with momentum, as in the 2018 recipe."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.sgd import sgd

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import is_graphed, parameter_groups


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [create(parameter_groups(model, config), config, world)]


def create(groups: list[dict[str, Any]], config: TrainConfig, world: World) -> optim.Optimizer:
    if is_graphed(config, world) and not config.overlap_step:
        return CapturableSgd(groups, config.nesterov)
    return optim.SGD(groups, **options(config, world))


def options(config: TrainConfig, world: World) -> dict[str, Any]:
    """Returns the keyword arguments of torch's SGD."""
    # The fused kernel skips an overflowed step by itself. On a CPU it takes twice as long.
    fused = world.device.is_gpu or config.scales_loss(world.machines)
    return {"momentum": config.momentum, "nesterov": config.nesterov, "fused": fused}


class CapturableSgd(optim.Optimizer):
    """torch's fused SGD, with the momentum as a tensor.

    That kernel takes the momentum only as a number. So the buffers are multiplied by it first, and
    the kernel runs with a momentum of 1.
    """

    def __init__(self, groups: list[dict[str, Any]], nesterov: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": 0.0, "fused": True, "capturable": True})
        self._nesterov = nesterov
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self.found_inf = weights[0].new_zeros(())
        for weight in weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._step_group(weights, group["lr"], group["momentum"], group["weight_decay"])

    def _step_group(self, weights: list[Any], lr: Any, momentum: Tensor, decay: float) -> None:
        gradients = [weight.grad for weight in weights]
        buffers: list[Any] = [self.state[weight]["momentum_buffer"] for weight in weights]
        plain: dict[str, Any] = {"dampening": 0, "nesterov": False, "maximize": False}
        update = partial(sgd, weights, gradients, buffers, **plain)
        update = partial(update, fused=True, found_inf=self.found_inf)
        torch._foreach_mul_(buffers, torch.where(self.found_inf > 0, 1, momentum))
        if not self._nesterov:
            update(lr=lr, momentum=1, weight_decay=decay)
            return
        # Nesterov's step is the gradient, plus the momentum times the new buffer.
        torch._foreach_add_(gradients, weights, alpha=decay)
        update(lr=lr, momentum=0, weight_decay=0)
        update(lr=lr * momentum, momentum=1, weight_decay=0)
