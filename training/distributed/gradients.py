"""A model's gradients: one flat buffer, its buckets, and their reduction over the ranks."""

import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from imagenet18.errors import UsageError
from imagenet18.recipe.rings import rings
from training.distributed.world import TIMEOUT, World

# DDP's sizes. The first is small so that the network starts early.
FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20
Groups = list[Any]  # process groups, where None is that of all ranks

_WIRE_TYPES = {"fp16": torch.float16, "fp16-residual": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Bucket:
    index: int
    parameters: list[Tensor]
    gradients: Tensor  # their part of the flat buffer


class FlatGradients:
    """Each trained parameter's `grad` is a view of `flat`, so passes accumulate there."""

    def __init__(self, groups: list[list[Tensor]]) -> None:
        """Each of `groups` becomes a bucket."""
        parameters = [parameter for group in groups for parameter in group]
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        # With each weight's own strides, or fused optimisers would be silently wrong.
        self.views = {
            parameter: part.as_strided(parameter.shape, torch.empty_like(parameter).stride())
            for parameter, part in zip(parameters, self.flat.split(sizes), strict=True)  # type: ignore[no-untyped-call]
        }
        parts = torch.split(self.flat, [sum(map(Tensor.numel, group)) for group in groups])
        self._buckets = [Bucket(index, group, parts[index]) for index, group in enumerate(groups)]
        self.attach()

    def attach(self) -> None:
        """Follows `requires_grad`. A frozen parameter has no `grad`, so optimisers pass it over."""
        for parameter, view in self.views.items():
            parameter.grad = view if parameter.requires_grad else None
        self.buckets = [b for b in self._buckets if any(p.requires_grad for p in b.parameters)]

    def cut_like_buckets(self, parts: dict[int, Tensor]) -> dict[int, Tensor]:
        """Cuts anew what was kept for each bucket, perhaps by a run with other buckets."""
        whole = torch.cat([parts[index] for index in sorted(parts)])
        whole = torch.nn.functional.pad(whole, (0, len(self.flat) - len(whole)))
        return dict(enumerate(torch.split(whole, [len(b.gradients) for b in self._buckets])))


def cut_into_buckets(parameters: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = [[]]
    room = FIRST_BUCKET_BYTES
    for parameter in parameters:
        if room <= 0:
            groups.append([])
            room = BUCKET_BYTES
        groups[-1].append(parameter)
        room -= parameter.nbytes
    return groups


def backward_order(parameters: list[Tensor], loss: Tensor) -> list[Tensor]:
    """Sorts parameters by when a backward pass reaches them. Those that it does not come last."""
    reached: list[Tensor] = []
    with _on_gradients(parameters, reached.append):
        loss.backward()  # type: ignore[no-untyped-call]
    return list(dict.fromkeys([*reached, *parameters]))


def backward(
    loss: Tensor, groups: Sequence[Sequence[Tensor]], on_complete: Callable[[int], None]
) -> None:
    """Runs a backward pass, and reports each group as soon as its parameters have gradients.

    It reports every group, and in their order, since all ranks must reduce in the same one.
    """
    # The last group is complete only when the pass ends, so it needs no hooks.
    hooked = {
        p: number for number, group in enumerate(groups[:-1]) for p in group if p.requires_grad
    }
    missing: list[set[Tensor]] = [set() for _ in groups]
    for parameter, number in hooked.items():
        missing[number].add(parameter)
    unreported = deque(range(len(groups)))

    def arrive(parameter: Tensor) -> None:
        if hooked[parameter] < unreported[0]:
            raise UsageError(
                "a parameter got a second gradient after the ranks had begun to reduce its first",
                "give torch.utils.checkpoint use_reentrant=False",
            )
        missing[hooked[parameter]].discard(parameter)
        while len(unreported) > 1 and not missing[unreported[0]]:
            on_complete(unreported.popleft())

    with _on_gradients(list(hooked), arrive):
        loss.backward()  # type: ignore[no-untyped-call]
    for number in unreported:
        on_complete(number)


@contextmanager
def _on_gradients(parameters: list[Tensor], hook: Callable[[Tensor], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
        yield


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
