"""Muon: Nesterov momentum, orthogonalised, for weight matrices. AdamW takes the rest.

From Keller Jordan's Muon (2024). Updates are scaled to the size of AdamW's, as in Liu et al., "Muon
is Scalable for LLM Training" (2025), so one learning rate and one weight decay serve both.
torch's own Muon takes no convolutions, and does all of the work on every rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import assign_owners, parameter_groups

NEWTON_SCHULZ_STEPS = 3
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
UPDATE_RMS = 0.2
ADAMW_BETA2 = 0.99


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    # By name, which leaves out position embeddings and layer scales. The last is the head.
    matrices = [
        parameter
        for name, parameter in model.named_parameters()
        if name.endswith("weight") and parameter.ndim >= 2 and parameter.requires_grad
    ][:-1]
    taken = set(matrices)
    others = [
        group | {"params": [p for p in group["params"] if p not in taken]}
        for group in parameter_groups(model, config)
    ]
    adamw = optim.AdamW(others, betas=(config.momentum, ADAMW_BETA2), fused=True)
    if not matrices:  # only the head is trained
        return [adamw]
    # fp16 has too little range for a product of gradients.
    halved = config.precision != "fp32" and world.all(world.device.has_fast_bf16)
    dtype = torch.bfloat16 if halved else torch.float32
    return [Muon(matrices, config.weight_decay, world, dtype), adamw]


class Muon(optim.Optimizer):
    """Every rank keeps all of the momentum, and orthogonalises its share of the matrices."""

    def __init__(
        self, weights: Sequence[Tensor], weight_decay: float, world: World, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay})
        self._world = world
        sizes = [weight.numel() for weight in weights]
        self._flat = torch.zeros(sum(sizes), dtype=dtype, device=world.device.target)
        shapes = [(len(weight), weight[0].numel()) for weight in weights]
        # Views of `_flat`, twice: as matrices, and with each weight's shape and layout.
        parts = torch.split(self._flat, sizes)
        self._matrices = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._updates = [
            matrix.view(weight.movedim(1, -1).shape).movedim(-1, 1)
            for matrix, weight in zip(self._matrices, weights, strict=True)
        ]
        self._mine: dict[tuple[int, int], list[int]] = {}  # one batched product for each shape
        for index, owner in enumerate(assign_owners(shapes, world.size)):
            if owner == world.rank:
                self._mine.setdefault(shapes[index], []).append(index)
        for weight in weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, lr, momentum = group["params"], group["lr"], group["momentum"]
        gradients = [weight.grad for weight in weights]
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, buffers, momentum)
        if self._world.distributed:
            self._flat.zero_()
        for indices in self._mine.values():
            matrices = [self._matrices[index] for index in indices]
            torch._foreach_copy_(
                [self._updates[i] for i in indices], [gradients[i] for i in indices]
            )
            torch._foreach_copy_(matrices, orthogonalise(torch.stack(matrices)).unbind())
        # Shares differ in size, so an all-gather would be mostly padding. Adding zeros is exact.
        self._world.all_reduce_async(self._flat)()
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_add_(weights, self._updates, alpha=-lr)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings each matrix's singular values near 1, and scales it to an RMS near UPDATE_RMS.

    A Newton-Schulz step multiplies X by a polynomial of its Gram matrix. Iterating on that small
    square, and multiplying X once at the end, halves the work for a 3 x 3 convolution.
    """
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalise(matrices.mT).mT
    gram = matrices @ matrices.mT
    squared_norm = gram.diagonal(dim1=1, dim2=2).float().sum(1).view(-1, 1, 1).clamp(min=1e-30)
    gram /= squared_norm
    product = factor = _newton_schulz_factor(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _newton_schulz_factor(gram)
        product = factor @ product
    return product.mul_(UPDATE_RMS * math.sqrt(columns) * squared_norm.rsqrt()) @ matrices


def _newton_schulz_factor(gram: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
