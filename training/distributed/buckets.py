"""Keeps a model's gradients in one flat buffer, cut into the buckets that ranks reduce."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from imagenet18.errors import UsageError

# DDP's sizes. The first is small so that the network starts early.
FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20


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
