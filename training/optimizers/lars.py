"""LARS: SGD with each layer's step in proportion to the norm of its weights.

From You et al., "Large Batch Training of Convolutional Networks" (2017). Biases and normalisation
layers take plain SGD steps, as is usual.
"""

import torch
from torch import nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import parameter_groups, sgd

TRUST_COEFFICIENT = 0.001


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    groups = []
    for group in parameter_groups(model, config):
        vectors = [p for p in group["params"] if p.ndim < 2]
        matrices = [p for p in group["params"] if p.ndim >= 2]
        # The decay is scaled with the gradient, so `_scale_gradients` adds it and SGD does not.
        adapted = {"params": matrices, "weight_decay": 0.0, "lars_decay": group["weight_decay"]}
        groups += [each for each in (group | {"params": vectors}, adapted) if each["params"]]
    optimizer = sgd.create(groups, config, world)
    optimizer.register_step_pre_hook(_scale_gradients)
    return [optimizer]


@torch.no_grad()
def _scale_gradients(optimizer: optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]  # not frozen
        if not weights or "lars_decay" not in group:
            continue
        decay = group["lars_decay"]
        gradients = [weight.grad for weight in weights]
        weight_norms = torch.stack(torch._foreach_norm(weights))
        gradient_norms = torch.stack(torch._foreach_norm(gradients))
        trust = TRUST_COEFFICIENT * weight_norms / (gradient_norms + decay * weight_norms)
        trust = torch.where((weight_norms > 0) & (gradient_norms > 0), trust, 1.0)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, trust.unbind())
