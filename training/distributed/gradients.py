"""Reduces buckets of gradients: the interface, and the mean with compression and stripes."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from imagenet18.errors import UsageError
from imagenet18.recipe.rings import rings
from training.distributed.world import TIMEOUT, World

Groups = list[Any]  # process groups, where None is that of all ranks

_WIRE_TYPES = {"fp16": torch.float16, "fp16-residual": torch.float16, "bf16": torch.bfloat16}


def cannot_stripe() -> UsageError:
    return UsageError(
        f"torch {torch.__version__} sorts a group's ranks, so it cannot keep a ring's order",
        "use torch 2.12 or newer, or --rings recipe",
    )


def ring_groups(world: World) -> Groups:
    """Creates a process group for each ring. NCCL visits a group's ranks in order."""
    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        raise cannot_stripe()
    orders = rings(world.machines, world.size // world.machines)
    return [dist.new_group(order, TIMEOUT, sort_ranks=False) for order in orders] or [None]


class Reducer(ABC):
    """Combines the ranks' gradients, so that every rank has the same."""

    keeps_residual = False

    def __init__(self, world: World, compress: str) -> None:
        self._world = world
        self._wire_type = _WIRE_TYPES.get(compress, torch.float32)
        # What rounding has left unsent, for each bucket. Unscaled, since the loss scale moves.
        self.residuals: dict[int, Tensor] = {}
        self._proposed: dict[int, Tensor] = {}

    @abstractmethod
    def reduce(self, gradients: Tensor, index: int, sizes: Sequence[int]) -> Future[Tensor]:
        """Starts reducing bucket `index` in place. It holds tensors of these sizes, in a row."""

    def commit(self, skipped: Tensor) -> None:
        """Keeps the step's new residuals, unless an overflow skipped the step."""
        for index, proposed in self._proposed.items():
            before = self.residuals.get(index, 0.0)
            self.residuals[index] = torch.where(skipped > 0, before, proposed)
        self.discard()

    def discard(self) -> None:
        self._proposed = {}


class MeanReducer(Reducer):
    """Averages over all ranks."""

    def __init__(self, world: World, compress: str, groups: Groups, loss_scale: Tensor) -> None:
        super().__init__(world, compress)
        self._groups = groups
        self._loss_scale = loss_scale
        self.keeps_residual = compress == "fp16-residual"

    def reduce(self, gradients: Tensor, index: int, sizes: Sequence[int]) -> Future[Tensor]:
        # First, or the sum could overflow fp16.
        gradients.mul_(1 / self._world.size)
        if index in self.residuals:
            gradients.addcmul_(self.residuals[index], self._loss_scale)
        wire = gradients.to(self._wire_type)
        if self.keeps_residual:
            self._proposed[index] = (gradients - wire).div_(self._loss_scale)
        cut = wire.tensor_split(len(self._groups))
        stripes = [
            dist.all_reduce(stripe, group=group, async_op=True).get_future()
            for stripe, group in zip(cut, self._groups, strict=True)
        ]

        def finish(_: object) -> Tensor:
            for stripe in stripes:
                stripe.wait()
            return gradients if wire is gradients else gradients.copy_(wire)

        # Chained on a real future: the one from collect_all would know nothing of CUDA streams.
        finished: Future[Tensor] = stripes[-1].then(finish)
        return finished
