"""Adasum: the mean of the gradients within a machine, and their adaptive sum between machines.

From Maleki et al., "Scaling Distributed Training with Adaptive Summation" (2021). For each layer,
machines are merged in pairs, and each gradient loses a share of the other's projection on it.
So orthogonal gradients add, and parallel ones average.

The result is a weighted sum whose weights depend only on the gradients' dot products. So each rank
takes one slice of the bucket from every machine, and the ranks add up the slices' dot products.
That sends as many bytes between machines as a ring does, for any number of machines.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.functional import pad

from training.distributed.gradients import Reducer
from training.distributed.world import TIMEOUT, World


class AdasumReducer(Reducer):
    def __init__(self, world: World, compress: str) -> None:
        super().__init__(world, compress)
        ranks, gpus = list(range(world.size)), world.local_size
        machines = [ranks[first : first + gpus] for first in ranks[::gpus]]
        across = [ranks[local_rank::gpus] for local_rank in range(gpus)]
        self._within: Any = dist.new_subgroups_by_enumeration(machines, TIMEOUT)[0]
        self._across: Any = dist.new_subgroups_by_enumeration(across, TIMEOUT)[0]

    def reduce(self, gradients: Tensor, index: int, sizes: Sequence[int]) -> Future[Tensor]:
        # Not a chain of futures: gloo would start two buckets' later stages in any order.
        return self._world.device.in_background(partial(self._adasum, gradients, sizes))

    def _adasum(self, gradients: Tensor, sizes: Sequence[int]) -> Tensor:
        world = self._world
        padded = pad(gradients, (0, -len(gradients) % world.size)).div_(world.local_size)
        shards = list(padded.view(world.local_size, -1))
        shard = torch.empty_like(shards[0])
        dist.reduce_scatter(shard, shards, group=self._within)
        wire = shard.to(self._wire_type).view(world.machines, -1)
        slices = torch.empty_like(wire)  # this rank's slice, as each machine has it
        dist.all_to_all_single(slices, wire, group=self._across)

        # In fp64, since the squares of scaled or tiny gradients leave fp32's range.
        start = (world.local_rank * world.machines + world.node) * slices.shape[1]
        layers = _split_by_layer(slices.double(), start, sizes)
        dots = padded.new_zeros(len(sizes), world.machines, world.machines, dtype=torch.float64)
        for number, layer in layers.items():
            torch.mm(layer, layer.T, out=dots[number])
        for group in (self._within, self._across):
            dist.all_reduce(dots, group=group)
        weights = adasum_weights(dots)
        result = torch.zeros_like(slices[0])
        for number, part in _split_by_layer(result, start, sizes).items():
            part.copy_(weights[number] @ layers[number])

        dist.all_gather(list(wire), result, group=self._across)
        dist.all_gather(shards, wire.flatten().to(padded.dtype), group=self._within)
        return gradients.copy_(padded[: len(gradients)])


def adasum_weights(dots: Tensor) -> Tensor:
    """Returns each machine's weight in each layer, from layers x machines x machines dot products.

    In the paper, each gradient of a pair loses half of the projection. Here it loses its share of
    the pair's machines, so that parallel gradients average for any number of machines.
    """
    layers, machines, _ = dots.shape
    absent = (1 << (machines - 1).bit_length()) - machines  # their zero gradients change nothing
    dots = pad(dots, (0, absent, 0, absent))
    counts = pad(dots.new_ones(machines), (0, absent))
    weights = torch.ones_like(dots[:, 0])
    while pairs := len(counts) // 2:
        squares = dots.diagonal(dim1=1, dim2=2).view(layers, pairs, 2)
        between = dots[:, 0::2, 1::2].diagonal(dim1=1, dim2=2)[..., None]
        counts = counts.view(pairs, 2)
        shares = counts / counts.sum(1, keepdim=True)
        factors = torch.where(squares > 0, 1 - shares * between / squares, 1).flatten(1)
        weights.view(layers, 2 * pairs, -1).mul_(factors[..., None])
        dots = (factors[:, :, None] * dots * factors[:, None]).view(layers, pairs, 2, pairs, 2)
        dots, counts = dots.sum((2, 4)), counts.sum(1)
    return weights[:, :machines]


def _split_by_layer(piece: Tensor, start: int, sizes: Sequence[int]) -> dict[int, Tensor]:
    """Returns views of the layers that have values in a piece of the bucket, by their numbers."""
    return {
        number: piece[..., max(first, 0) : end]
        for number, (first, end) in enumerate(pairwise(accumulate(sizes, initial=-start)))
        if end > 0 and first < piece.shape[-1]
    }
