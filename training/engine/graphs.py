"""A step as CUDA graphs: one for a pass, and one for each stage of the weight update.

Collectives stay outside, since capturing them needs a particular NCCL.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from training.devices.base import Device
from training.distributed.buckets import FlatGradients, backward
from training.engine.loss import PassInputs
from training.optimizers import Stage

# Returns the scaled loss and the score.
Forward = Callable[[nn.Module, PassInputs], tuple[Tensor, Tensor]]


class GraphedPass:
    """Adds a forward and backward pass's gradients to the flat buffer."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        example: PassInputs,
        gradients: FlatGradients,
        device: Device,
        fused: bool,
    ) -> None:
        """With `fused`, the pass uses the kernels of `training.kernels`."""
        self.shape = example.images.shape
        self.fused = fused
        self._forward = forward
        self._inputs = example
        self._gradients = gradients
        self._device = device
        # The same memory under new leaves, whose gradients can be added a bucket at a time.
        self._leaves: dict[Tensor, Tensor] = {
            p: nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()
        }
        shared = {id(buffer): buffer for buffer in model.buffers()}
        self._replica = copy.deepcopy(model, shared | {id(p): v for p, v in self._leaves.items()})
        if fused:
            from training.kernels.resnet import FusedResNet

            self._replica = FusedResNet(self._replica)
        self._milestones: dict[int, Callable[[], AbstractContextManager[object]]] = {}
        self._replay = device.capture(self._run)

    def replay(self, inputs: PassInputs) -> Tensor:
        """Returns the score."""
        for static, new in zip(self._inputs, inputs, strict=True):
            static.copy_(new)
        return self._replay()[0].clone()

    def after_bucket(self, number: int) -> AbstractContextManager[object]:
        """Work that is queued in this context waits for that bucket, and not for the whole pass."""
        return self._milestones.get(number, nullcontext)()

    def _run(self) -> list[Tensor]:
        loss, score = self._forward(self._replica, self._inputs)
        buckets = self._gradients.buckets
        backward(loss, [[self._leaves[p] for p in b.parameters] for b in buckets], self._add_bucket)
        return [score]

    def _add_bucket(self, number: int) -> None:
        buckets = self._gradients.buckets
        views, found = [], []
        for parameter in buckets[number].parameters:
            leaf = self._leaves[parameter]
            if leaf.grad is not None:
                views.append(self._gradients.views[parameter])
                found.append(leaf.grad)
                leaf.grad = None
        if views:
            torch._foreach_add_(views, found)
        if number < len(buckets) - 1:
            self._milestones[number] = self._device.milestone()


def graph_stage(stage: Stage, device: Device) -> Stage:
    """Returns the stage as a graph's replay, if it is capturable. Capturing runs it too."""
    if not stage.capturable:
        return stage

    def run_once() -> list[Tensor]:
        stage.run()
        return []

    replay = device.capture(run_once)
    captured = stage.constants()
    return stage._replace(run=lambda: replay() if stage.constants() == captured else stage.run())
