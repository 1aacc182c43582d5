"""Muon: Nesterov momentum, orthogonalised, for weight matrices. AdamW takes the rest.

From Keller Jordan's Muon (2024). Updates are scaled to the size of AdamW's, as in Liu et al., "Muon
is Scalable for LLM Training" (2025), so one learning rate and one weight decay serve both.
torch's own Muon takes no convolutions, and does all of the work on every rank.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn, optim

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World
from training.optimizers import Stage, adamw, assign_owners, parameter_groups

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
    rest = adamw.create(others, config, world, ADAMW_BETA2)
    if not matrices:  # only the head is trained
        return [rest]
    # fp16 has too little range for a product of gradients.
    halved = config.precision != "fp32" and world.all(world.device.has_fast_bf16)
    dtype = torch.bfloat16 if halved else torch.float32
    return [Muon(matrices, config.weight_decay, world, dtype), rest]


class Muon(optim.Optimizer):
    """Every rank keeps all of the momentum, and orthogonalises the matrices of some shapes.

    Its buffers are flat and sorted by rank and shape, so that few kernels cover all the matrices.
    """

    def __init__(
        self, weights: Sequence[Tensor], weight_decay: float, world: World, dtype: torch.dtype
    ) -> None:
        by_shape: dict[tuple[int, int], list[Tensor]] = {}
        for weight in weights:
            by_shape.setdefault((len(weight), weight[0].numel()), []).append(weight)
        costs = [len(group) * min(shape) ** 2 * max(shape) for shape, group in by_shape.items()]
        owners = dict(zip(by_shape, assign_owners(costs, world.size), strict=True))
        shapes = sorted(by_shape, key=owners.__getitem__)
        weights = [weight for shape in shapes for weight in by_shape[shape]]
        defaults = {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay, "capturable": True}
        super().__init__(weights, defaults)
        self._world = world
        self.found_inf = weights[0].new_zeros(())

        sizes = [len(by_shape[shape]) * math.prod(shape) for shape in shapes]
        self._momentum = weights[0].new_zeros(sum(sizes))
        self._scratch = torch.zeros_like(self._momentum)
        self._updates = torch.zeros_like(self._momentum, dtype=dtype)
        self._scratch_views = _like_weights(self._scratch, weights)
        for weight, view in zip(weights, _like_weights(self._momentum, weights), strict=True):
            self.state[weight]["momentum_buffer"] = view
        parts = dict(zip(shapes, torch.split(self._updates, sizes), strict=True))
        self._my_stacks = [parts[s].view(-1, *s) for s in shapes if owners[s] == world.rank]
        start = sum(len(parts[shape]) for shape in shapes if owners[shape] < world.rank)
        self._mine = slice(start, start + sum(map(Tensor.numel, self._my_stacks)))

    def stages(self) -> list[Stage]:
        return [
            Stage(self._orthogonalise),
            Stage(self._share, capturable=False),
            Stage(self._apply),
        ]

    @torch.no_grad()
    def _orthogonalise(self) -> None:
        (group,) = self.param_groups
        momentum, gradients, mine = group["momentum"], self._scratch, self._mine
        torch._foreach_copy_(self._scratch_views, [weight.grad for weight in group["params"]])
        gradients.masked_fill_(self.found_inf > 0, 0)
        self._momentum.lerp_(gradients, (1 - momentum) * (1 - self.found_inf))
        if self._world.distributed:
            self._updates.zero_()
        self._updates[mine].copy_(gradients[mine].lerp_(self._momentum[mine], momentum))
        for stack in self._my_stacks:
            stack.copy_(orthogonalise(stack))

    def _share(self) -> None:
        # Shares differ in size, so an all-gather would be mostly padding. Adding zeros is exact.
        self._world.all_reduce_async(self._updates)()

    @torch.no_grad()
    def _apply(self) -> None:
        (group,) = self.param_groups
        lr = group["lr"] * (1 - self.found_inf)
        self._scratch.copy_(self._updates).mul_(lr)
        torch._foreach_mul_(group["params"], 1 - lr * group["weight_decay"])
        torch._foreach_sub_(group["params"], self._scratch_views)


def _like_weights(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Returns a view for each weight, with its shape and in channels-last layout."""
    parts = torch.split(flat, [weight.numel() for weight in weights])
    return [
        part.view(weight.movedim(1, -1).shape).movedim(-1, 1)
        for part, weight in zip(parts, weights, strict=True)
    ]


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
