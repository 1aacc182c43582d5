"""A step as CUDA graphs, and the check that they do what an eager step does.

There is one graph for a pass, and one for each stage of the weight update. Collectives stay
outside, since capturing them needs a particular NCCL.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from training.devices.base import Device
from training.distributed.gradients import FlatGradients, backward
from training.distributed.world import World
from training.engine.loss import PassInputs
from training.engine.update import WeightUpdate
from training.optimizers import Stage

# Returns the scaled loss and the score.
Forward = Callable[[nn.Module, PassInputs], tuple[Tensor, Tensor]]
# cuDNN's backward kernels add in no fixed order, so two eager passes differ slightly too.
_TOLERANCE = 0.02  # of a tensor's norm
_FLOOR = 1e-4  # of the whole gradient's norm, for tensors whose gradient is nearly zero
_NOISE_FACTOR = 3
_NEARLY_ZERO = 1e-3
_SLOWER = 1.02
_WARM_UPS, _TIMINGS = 1, 3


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


class MismatchError(Exception):
    """A graph's result is not an eager step's."""


@dataclass(frozen=True)
class StepGraphs:
    graphed_pass: GraphedPass
    stages: list[Stage]


@dataclass(frozen=True)
class GraphCheck:
    graphs: StepGraphs | None  # None if the ranks fall back to eager steps
    eager_seconds: float
    graph_seconds: float | None = None
    problems: dict[str, str] = field(default_factory=dict)  # by what was given up


def first_sound(
    candidates: Mapping[str, Callable[[], StepGraphs]],
    run_pass: Callable[[GraphedPass | None], None],
    world: World,
) -> GraphCheck:
    """Returns the first candidate that passes its checks on every rank, and is no slower.

    Every rank must call this. `run_pass` is a whole pass with its reduction.
    """
    eager_seconds = _time(partial(run_pass, None), world)
    graph_seconds = None
    problems: dict[str, str] = {}
    for name, capture in candidates.items():
        graphs, problem = _attempt(capture)
        problem = next(filter(None, world.all_gather_text(problem)), "")
        if graphs and not problem:
            graph_seconds = _time(partial(run_pass, graphs.graphed_pass), world)
            if graph_seconds <= _SLOWER * eager_seconds:
                return GraphCheck(graphs, eager_seconds, graph_seconds, problems)
            problem = (
                f"it is slower, at {graph_seconds * 1e3:.1f} ms against {eager_seconds * 1e3:.1f}"
            )
        problems[name] = problem
        del graphs  # the next one needs its memory
    return GraphCheck(None, eager_seconds, graph_seconds, problems)


def check_pass(found: list[Tensor], expected: list[Tensor], nudged: list[Tensor]) -> None:
    """Compares two passes' scores, changes in batch norm's statistics, and then gradients.

    `nudged` is a second eager pass, on images that differ by a rounding error. Other kernels round
    in other places, which flips some ReLUs, and this measures how far that moves each tensor.
    """
    norms = _norms(expected)
    allowed = _TOLERANCE * norms + _FLOOR * norms[2:].norm()
    allowed += _NOISE_FACTOR * _distances(nudged, expected)
    _require(_distances(found, expected) <= allowed, "its loss or gradients differ")


def capture_update(update: WeightUpdate, momentum: float, device: Device) -> list[Stage]:
    """Graphs the weight update, and checks it on random gradients. Changes no training state."""
    eager = update.stages()
    with restoring(update.tensors()):
        update.optimizer.set_hyperparameters(0.01, momentum)
        graphed = [graph_stage(stage, device) for stage in eager]
    found, expected = (_changes(update, stages, momentum, device) for stages in (graphed, eager))
    _require(_distances(found, expected) <= _TOLERANCE * _norms(expected), "its updates differ")
    return graphed


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yields copies of the tensors, and afterwards puts their values back."""
    live = [tensor.detach() for tensor in tensors]
    saved = [tensor.clone() for tensor in live]
    try:
        yield saved
    finally:
        for tensor, before in zip(live, saved, strict=True):
            tensor.copy_(before)


@contextmanager
def nonzero_weights(model: nn.Module) -> Iterator[None]:
    """Adds noise to parameters that are nearly zero, and afterwards restores the whole model.

    Behind a zeroed residual scale every gradient is zero, and would agree with a wrong graph's.
    """
    with restoring([*model.parameters(), *model.buffers()]):
        for weight in (parameter.detach() for parameter in model.parameters()):
            weight.add_(torch.rand_like(weight) * (weight.abs().max() < _NEARLY_ZERO), alpha=0.1)
        yield


def _attempt(capture: Callable[[], StepGraphs]) -> tuple[StepGraphs | None, str]:
    """No collective may run in `capture`: a rank that failed would leave the others waiting."""
    try:
        return capture(), ""
    except MismatchError as error:
        return None, str(error)
    except Exception as error:
        return None, f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _changes(
    update: WeightUpdate, stages: list[Stage], momentum: float, device: Device
) -> list[Tensor]:
    """Returns what a few steps change. Their rates are not the captured ones, and one overflows."""
    with restoring(update.tensors()) as before:
        device.seed(0)
        for number, (lr, moved) in enumerate([(0.1, momentum), (0.2, 0.5), (0.05, 0.5)]):
            update.gradients.normal_().mul_(update.loss_scale)
            if number == 1 and update.scales_loss:
                update.gradients[:1].fill_(torch.inf)
            update.optimizer.set_hyperparameters(lr, moved)
            for stage in stages:
                if stage.capturable:
                    stage.run()
        return list(torch._foreach_sub(update.tensors(), before))


def _require(agree: Tensor, what: str) -> None:
    if wrong := int((~agree).sum()):
        raise MismatchError(f"{what} from an eager step's, in {wrong} of {len(agree)} tensors")


def _norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm([tensor.float() for tensor in tensors]))


def _distances(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return _norms(torch._foreach_sub(first, second))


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
