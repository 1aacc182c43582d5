"""A forward and backward pass captured as a CUDA graph, and the check that it can be trusted.

The optimiser and the gradient reduction stay outside the graph: the learning rate and the momentum
change at every step, and captured collectives need a particular NCCL.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor, nn

from training.devices.base import Device
from training.distributed.world import World
from training.engine.loss import PassInputs

# Returns the scaled loss and the score.
Forward = Callable[[nn.Module, PassInputs], tuple[Tensor, Tensor]]

# cuDNN's backward kernels add in no fixed order, so two eager passes differ slightly too.
_TOLERANCE = 0.02  # of a tensor's norm
_FLOOR = 1e-4  # of the whole gradient's norm, for tensors whose gradient is nearly zero
_NEARLY_ZERO = 1e-3
_SLOWER = 1.02
_WARM_UPS, _TIMINGS = 2, 5


class GraphedPass:
    def __init__(
        self, model: nn.Module, forward: Forward, example: PassInputs, device: Device
    ) -> None:
        self.shape = example.images.shape
        self._forward = forward
        self._inputs = example
        # The same memory under new autograd leaves: DDP ties the real ones to the default stream.
        shared: dict[int, Tensor] = {id(buffer): buffer for buffer in model.buffers()}
        shared |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
        self._replica = copy.deepcopy(model, shared)
        self._replay = device.capture(lambda: self.run_eagerly(self._inputs))

    def replay(self, inputs: PassInputs) -> list[Tensor]:
        """Returns the score, then each gradient. The next replay overwrites them."""
        for static, new in zip(self._inputs, inputs, strict=True):
            static.copy_(new)
        return self._replay()

    def run_eagerly(self, inputs: PassInputs) -> list[Tensor]:
        loss, score = self._forward(self._replica, inputs)
        trained = [p for p in self._replica.parameters() if p.requires_grad]
        return [score, *torch.autograd.grad(loss, trained)]


@dataclass(frozen=True)
class GraphCheck:
    graph: GraphedPass | None  # None if the ranks fall back to eager passes
    problem: str = ""
    eager_seconds: float | None = None
    graph_seconds: float | None = None


@contextmanager
def nonzero_weights(model: nn.Module) -> Iterator[None]:
    """Adds noise to parameters that are nearly zero, and afterwards restores the whole model.

    Behind a zeroed residual scale every gradient is zero, and would agree with a wrong graph's.
    """
    saved = [(t.detach(), t.detach().clone()) for t in (*model.parameters(), *model.buffers())]
    for weight in (parameter.detach() for parameter in model.parameters()):
        weight.add_(torch.rand_like(weight) * (weight.abs().max() < _NEARLY_ZERO), alpha=0.1)
    yield
    for tensor, before in saved:
        tensor.copy_(before)


def capture_and_check(
    capture: Callable[[], GraphedPass],
    run_pass: Callable[[GraphedPass | None], None],
    inputs: PassInputs,
    world: World,
) -> GraphCheck:
    """Every rank must call this, and all of them get a graph or none does.

    `run_pass` is a whole pass with its reduction. `inputs` must differ from those captured.
    """
    eager_seconds = _time(lambda: run_pass(None), world)
    # No collective may run in here: a rank that failed would leave the others waiting.
    try:
        graph = capture()
        problem = _compare(graph, inputs, world.device)
    except Exception as error:
        problem = f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if problems := [text for text in world.all_gather_text(problem) if text]:
        return GraphCheck(None, problems[0], eager_seconds)
    graph_seconds = _time(lambda: run_pass(graph), world)
    if graph_seconds > _SLOWER * eager_seconds:
        problem = f"it is slower, at {graph_seconds * 1e3:.1f} ms against {eager_seconds * 1e3:.1f}"
        return GraphCheck(None, problem, eager_seconds, graph_seconds)
    return GraphCheck(graph, "", eager_seconds, graph_seconds)


def _compare(graph: GraphedPass, inputs: PassInputs, device: Device) -> str:
    """Returns how a replay differs from an eager pass, or "" if it does not."""
    # Run after the capture, this also shows that an eager pass still fits beside the graph.
    device.seed(0)
    expected = graph.run_eagerly(inputs)
    graph.replay(inputs)  # a graph that accumulates is right the first time
    device.seed(0)
    found = graph.replay(inputs)
    errors = torch.stack([(a - b).float().norm() for a, b in zip(found, expected, strict=True)])
    norms = torch.stack([tensor.float().norm() for tensor in expected])
    agree = errors <= _TOLERANCE * norms + _FLOOR * norms[1:].norm()
    if wrong := int((~agree).sum()):
        return (
            f"its loss or gradients differ from an eager pass's, in {wrong} of {len(agree)} tensors"
        )
    return ""


def _time(action: Callable[[], None], world: World) -> float:
    """Returns the slowest rank's median, so that all ranks decide alike."""
    samples = []
    for _ in range(_WARM_UPS + _TIMINGS):
        world.barrier()
        began = time.perf_counter()
        action()
        world.device.synchronize()
        samples.append(time.perf_counter() - began)
    mine = torch.full((1,), median(samples[_WARM_UPS:]), device=world.device.target)
    return float(world.all_gather(mine).max())
