"""K-FAC: SGD on gradients that are preconditioned by Kronecker factors of the Fisher matrix.

Distributed as in Pauloski et al., "Convolutional Neural Network Training with Distributed K-FAC"
(2020). A layer has two factors: the second moments of its inputs, and of its outputs' gradients.
Every rank keeps them all and preconditions every layer, so most steps send only the gradients.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import pad
from torch.utils.hooks import RemovableHandle

from imagenet18.recipe.settings import KFAC_UPDATES_PER_REFRESH, TrainConfig
from imagenet18.text import plural
from training.distributed.world import World
from training.optimizers import assign_owners, parameter_groups, sgd

FACTOR_DECAY = 0.95
# All ranks together sample a step's first images, until a layer has both of these.
SAMPLED_IMAGES, SAMPLED_PATCHES = 32, 1 << 15


def build(model: nn.Module, config: TrainConfig, world: World) -> list[optim.Optimizer]:
    return [Kfac(model, config, world)]


class Kfac(optim.SGD):
    def __init__(self, model: nn.Module, config: TrainConfig, world: World) -> None:
        # With a loss scale SGD is fused, so the factors need no copy to roll a step back.
        super().__init__(parameter_groups(model, config), **sgd.options(config, world))
        self._config = config
        self._world = world
        for parameter in (p for group in self.param_groups for p in group["params"]):
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

        suitable = [Layer(module, self.state[module.weight]) for module in _suitable(model)]
        self._layers = [each for each in suitable if max(each.sizes) <= config.kfac_max_factor]
        self._too_large = len(suitable) - len(self._layers)
        # Flat, so that one message carries every layer's part.
        packed = [layer.packed_length for layer in self._layers]
        decomposed = [layer.decomposed_length for layer in self._layers]
        zeros = partial(torch.zeros, device=world.device.target)
        self._sums, self._running = zeros(sum(packed)), zeros(sum(packed))
        self._eigen = zeros(sum(decomposed))
        sums, running = torch.split(self._sums, packed), torch.split(self._running, packed)
        eigen = torch.split(self._eigen, decomposed)
        for number, layer in enumerate(self._layers):
            layer.attach(sums[number], running[number], eigen[number])
        self._wait_for_sums: Callable[[], object] | None = None

    def describe(self) -> str:
        # Whether the model ever calls a layer is not known yet.
        note = f"K-FAC has factors for up to {plural(len(self._layers), 'layer')}"
        if self._too_large:
            note += f", but not for {self._too_large} over --kfac-max-factor"
        return f"{note}; the other parameters get SGD"

    def observe(self, images: int, loss_factor: Tensor) -> list[RemovableHandle]:
        if not self._updates_factors():
            return []
        self.synchronize()
        return [
            layer.module.register_forward_hook(
                partial(layer.observe, images, loss_factor, self._world.size), prepend=True
            )
            for layer in self._trained()
        ]

    def synchronize(self) -> None:
        """Adds the ranks' last sums to the running factors, unless they overflowed."""
        if wait := self._wait_for_sums:
            self._wait_for_sums = None
            wait()
            updated = self._sums.add_(self._running, alpha=FACTOR_DECAY)
            torch.where(updated.sum().isfinite(), updated, self._running, out=self._running)
            self._sums.zero_()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self._updates_factors():
            self.synchronize()
            self._wait_for_sums = self._world.all_reduce_async(self._sums)
        if self._refreshes():
            self._refresh()
        for layer in self._trained():
            layer.end_step()
        self._precondition()
        super().step()

    def _trained(self) -> list["Layer"]:
        return [layer for layer in self._layers if layer.module.weight.requires_grad]

    def _steps(self) -> int | None:
        """Counts the steps since the start, or since the frozen layers began to train."""
        return min((layer.state["steps"] for layer in self._trained()), default=None)

    def _refreshes(self) -> bool:
        """True if this step decomposes the factors. Early ones do, as they change fast then."""
        steps, every = self._steps(), self._config.kfac_every
        return steps is not None and (steps.bit_count() < 2 if steps < every else not steps % every)

    def _updates_factors(self) -> bool:
        steps, every = self._steps(), max(1, self._config.kfac_every // KFAC_UPDATES_PER_REFRESH)
        return steps is not None and (not steps % every or self._refreshes())

    def _refresh(self) -> None:
        """Shares the eigendecompositions out among the ranks. On a GPU, the host waits for them."""
        self.synchronize()
        for layer in self._layers:  # one that is frozen, or is never called, has seen no image
            layer.state["has_factors"] = layer.state["factors"][0].item() > 0
        work = [
            (each, side) for each in self._layers if each.state["has_factors"] for side in (0, 1)
        ]
        costs = [layer.sizes[side] ** 3 for layer, side in work]
        self._eigen.zero_()
        for (layer, side), owner in zip(work, assign_owners(costs, self._world.size), strict=True):
            if owner == self._world.rank:
                layer.decompose(side)
        # Shares differ in size, so an all-gather would be mostly padding. Adding zeros is exact.
        self._world.all_reduce_async(self._eigen)()

    def _precondition(self) -> None:
        """Replaces the gradients, all scaled down alike if the step would pass the KL clip."""
        layers = [
            layer
            for layer in self._layers
            if layer.state["has_factors"] and layer.module.weight.grad is not None
        ]
        lrs = {p: group["lr"] for group in self.param_groups for p in group["params"]}
        norms = [
            layer.precondition(self._config.kfac_damping) * lrs[layer.module.weight] ** 2
            for layer in layers
        ]
        if layers and self._config.kfac_kl_clip:
            scale = (self._config.kfac_kl_clip / torch.stack(norms).sum()).sqrt().clamp(max=1)
            torch._foreach_mul_([p.grad for layer in layers for p in layer.parameters], scale)


class Layer:
    """A convolution or a linear layer, as a matrix with a row for each output.

    A bias is one more column, whose input is 1. Side 0 is the inputs, and side 1 the outputs.
    """

    def __init__(self, module: Any, state: dict[str, Any]) -> None:
        self.module = module
        self.state = state
        self._has_bias = module.bias is not None and module.bias.requires_grad
        self.parameters = [module.weight, module.bias][: 1 + self._has_bias]
        self.sizes = module.weight[0].numel() + self._has_bias, len(module.weight)
        self._triangles = [size * (size + 1) // 2 for size in self.sizes]
        self.packed_length = 1 + sum(self._triangles)
        self.decomposed_length = sum(size * (size + 1) for size in self.sizes)
        self._sampled = 0.0  # images, in this step

    def attach(self, sums: Tensor, running: Tensor, eigen: Tensor) -> None:
        """`sums` and `running` hold a count of images, then both upper triangles' sums."""
        self._count, *self._sums = torch.split(sums, [1, *self._triangles])
        parts = torch.split(eigen, [size * (size + 1) for size in self.sizes])
        # For each side, a row of eigenvalues above the eigenvectors.
        self._eigen = [part.view(-1, size) for part, size in zip(parts, self.sizes, strict=True)]
        self.state |= {"factors": running, "eigen": eigen, "steps": 0, "has_factors": False}

    def observe(
        self, images: int, loss_factor: Tensor, ranks: int, _: Any, inputs: Any, output: Tensor
    ) -> Tensor | None:
        """A forward hook that has the backward pass add this pass's sample to the sums."""
        positions = output.numel() / (images * self.sizes[1])
        quota = math.ceil(max(SAMPLED_IMAGES, SAMPLED_PATCHES / positions) / ranks)
        if self._sampled >= quota or not (inputs and output.requires_grad):
            return None
        batch = self._as_batch(inputs[0].detach())
        taken = min(len(batch), math.ceil(len(batch) * (quota - self._sampled) / images))
        sample, count = batch[:taken].to(torch.float32, copy=True), images * taken / len(batch)

        def record(gradient: Tensor) -> None:
            rows = self._patches(sample)
            self._add(
                0, pad(rows, (0, 1), value=1.0) if self._has_bias else rows, count / len(rows)
            )
            # Of each image's own loss, and unscaled before it is squared.
            own = self._as_batch(gradient)[:taken].float() * (images / loss_factor)
            self._add(1, own.movedim(1, -1).flatten(0, -2), 1)
            self._count += count
            self._sampled += count

        # A view would lose its hook to an in-place activation.
        output = output.clone() if output._is_view() else output
        output.register_hook(record)  # type: ignore[no-untyped-call]
        return output

    def end_step(self) -> None:
        self.state["steps"] += 1
        self._sampled = 0.0

    def decompose(self, side: int) -> None:
        count, *triangles = torch.split(self.state["factors"], [1, *self._triangles])
        factor = count.new_zeros(self.sizes[side], self.sizes[side])
        factor[self._upper(side)] = triangles[side] / count
        values, vectors = _eigh(factor)
        self._eigen[side][0] = values.clamp(min=0)
        self._eigen[side][1:] = vectors

    def precondition(self, damping: float) -> Tensor:
        """Multiplies the gradient by the damped inverse, and returns its squared Fisher norm."""
        weight, *bias = (parameter.grad for parameter in self.parameters)
        weight = weight.movedim(1, -1)
        gradient = torch.column_stack([weight.flatten(1), *bias])
        inputs, outputs = self._eigen
        rotated = outputs[1:].T @ gradient @ inputs[1:]
        scaled = rotated / outputs[0].outer(inputs[0]).add_(damping)
        result = outputs[1:] @ scaled @ inputs[1:].T
        weight.copy_(result[:, : weight[0].numel()].reshape(weight.shape))
        if bias:
            bias[0].copy_(result[:, -1])
        norm: Tensor = scaled.flatten().dot(rotated.flatten())
        return norm

    def _as_batch(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *tensor.shape[1 - self.module.weight.ndim :])

    def _patches(self, batch: Tensor) -> Tensor:
        """Returns a row for each position of the output, with the inputs that it depends on."""
        conv = self.module
        if isinstance(conv, nn.Linear):
            return batch
        mode = conv.padding_mode.replace("zeros", "constant")
        batch = pad(batch, conv._reversed_padding_repeated_twice, mode)
        axes = zip((2, 3), conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, kernel, stride, dilation in axes:
            batch = batch.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        return batch.movedim(1, -1).flatten(3).flatten(0, 2)

    def _add(self, side: int, rows: Tensor, weight: float) -> None:
        self._sums[side].add_((rows.T @ rows)[self._upper(side)], alpha=weight)

    def _upper(self, side: int) -> tuple[Tensor, ...]:
        size = self.sizes[side]
        return torch.triu_indices(size, size, device=self._count.device).unbind()


def _suitable(model: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    """Lists the trained layers that are one matrix product, with weights of their own."""
    uses: Counter[Tensor] = Counter(
        p for module in model.modules() for p in module.parameters(recurse=False)
    )
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
        and type(module).forward in (nn.Conv2d.forward, nn.Linear.forward)
        and getattr(module, "groups", 1) == 1
        and uses[module.weight] == 1
        and module.weight.requires_grad
    ]


def _eigh(upper: Tensor) -> tuple[Tensor, Tensor]:
    """Decomposes in fp32, or in fp64 if that fails, as it can with many equal eigenvalues."""
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        values, vectors = torch.linalg.eigh(upper, UPLO="U")
        if (values.sum() + vectors.sum()).isfinite():
            return values, vectors
    values, vectors = torch.linalg.eigh(upper.double(), UPLO="U")
    return values, vectors
