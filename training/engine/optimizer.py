"""Steps any torch optimisers as one, skipping an overflowed step without a host sync."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.optim import Optimizer

from training.optimizers import PassObserver, Stage, Staged

OptimizerState = dict[str, dict[str, Any]]  # by parameter name, so that grouping can change


class CombinedOptimizer:
    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        lr_factors: dict[Tensor, float],
        can_overflow: bool,
    ) -> None:
        """`lr_factors` multiplies the learning rate of some parameters."""
        self._can_overflow = can_overflow
        for optimizer in optimizers:
            optimizer.param_groups = [
                part for group in optimizer.param_groups for part in _split(group, lr_factors)
            ]
        self._optimizers = optimizers
        self._observers = [each for each in optimizers if isinstance(each, PassObserver)]
        self.notes = [observer.describe() for observer in self._observers]
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters()
        }
        self.param_groups = [group for each in optimizers for group in each.param_groups]
        self.parameters = [
            parameter for group in self.param_groups for parameter in group["params"]
        ]
        self.skipped = self.parameters[0].new_zeros(1)  # 1 if the last step overflowed
        # Graphs read these, where a number would stay as it was captured.
        self._momentum = self.skipped.new_zeros(())
        self._lrs = {g["lr_factor"]: self.skipped.new_zeros(()) for g in self.param_groups}
        self._create_state()
        for optimizer in filter(_skips_by_itself, optimizers if can_overflow else []):
            optimizer.found_inf = self.skipped[0]  # type: ignore[attr-defined]

    def begin_step(self, lr: float, momentum: float) -> None:
        self.set_hyperparameters(lr, momentum)

    def set_hyperparameters(self, lr: float, momentum: float) -> None:
        for factor, tensor in self._lrs.items():
            tensor.fill_(lr * factor)
        self._momentum.fill_(momentum)
        for optimizer in self._optimizers:
            as_tensors = _is_capturable(optimizer)
            for group in optimizer.param_groups:
                factor = group["lr_factor"]
                group["lr"] = self._lrs[factor] if as_tensors else lr * factor
                if "betas" in group:  # torch's fused kernel takes them only as numbers
                    group["betas"] = (momentum, *group["betas"][1:])
                elif "momentum" in group:
                    group["momentum"] = self._momentum if as_tensors else momentum

    def after_reduction(self, reduced: Future[Tensor], parameters: list[Tensor]) -> Future[Tensor]:
        """Returns what a pass must wait for, once it has started to reduce these gradients."""
        return reduced

    @contextmanager
    def observing(self, images: int, loss_factor: Tensor) -> Iterator[bool]:
        """Surrounds one of a step's passes, and yields whether the model has hooks for it."""
        with ExitStack() as stack:
            hooks = [hook for each in self._observers for hook in each.observe(images, loss_factor)]
            for hook in hooks:
                stack.callback(hook.remove)
            yield bool(hooks)

    def stages(self) -> list[Stage]:
        """Returns the step. It expects unscaled gradients, and `skipped` to be set."""
        stages = []
        for optimizer in filter(_has_gradients, self._optimizers):
            if isinstance(optimizer, Staged):
                stages += optimizer.stages()
            elif self._can_overflow and not _skips_by_itself(optimizer):
                stages.append(Stage(partial(self._step_or_roll_back, optimizer), capturable=False))
            else:
                constants = partial(_betas, optimizer)
                stages.append(Stage(optimizer.step, _is_capturable(optimizer), constants))
        return stages

    def capturable_state(self) -> list[Tensor]:
        return [
            t for each in filter(_is_capturable, self._optimizers) for t in _state_tensors(each)
        ]

    def state(self) -> OptimizerState:
        """Returns the live state, not a copy."""
        for observer in self._observers:
            observer.synchronize()
        return {
            self._names[parameter]: state
            for optimizer in self._optimizers
            for parameter, state in optimizer.state.items()
        }

    def load_state(self, saved: OptimizerState) -> None:
        for name, state in self.state().items():
            for key, value in saved[name].items():
                if isinstance(state.get(key), Tensor):
                    # In place: a fused kernel is silently wrong with strides unlike the weight's.
                    state[key].copy_(value)
                else:
                    state[key] = value

    def _create_state(self) -> None:
        """Has torch allocate the state now, which it would otherwise do in the first step.

        If that step overflowed there would be nothing to roll back to, and fused SGD would leave
        its momentum uninitialised.
        """
        self.set_hyperparameters(lr=0.0, momentum=0.9)
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        for optimizer in self._optimizers:
            if not optimizer.state:
                optimizer.step()
                torch._foreach_zero_(_state_tensors(optimizer) or [self.skipped])
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def _step_or_roll_back(self, optimizer: Optimizer) -> None:
        """Steps, and then restores the weights and the state if the step overflowed.

        torch has no foreach `where`, and multiplying NaN by zero does not clear it. So the choice
        is made on the bits as integers: new + (old - new) x skipped, which wraps around exactly.
        """
        weights = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        bits = [
            tensor.view(torch.int32)
            for tensor in (*weights, *_state_tensors(optimizer))
            if tensor.device == self.skipped.device
        ]
        change = torch._foreach_add(bits, 0)
        optimizer.step()
        torch._foreach_sub_(change, bits)
        torch._foreach_mul_(change, self.skipped[0].int())
        torch._foreach_add_(bits, change)


def _split(group: dict[str, Any], lr_factors: dict[Tensor, float]) -> list[dict[str, Any]]:
    parts: dict[float, list[Tensor]] = {}
    for parameter in group["params"]:
        parts.setdefault(lr_factors.get(parameter, 1), []).append(parameter)
    return [group | {"params": part, "lr_factor": factor} for factor, part in parts.items()]


def _skips_by_itself(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, Staged) or bool(optimizer.defaults.get("fused"))


def _is_capturable(optimizer: Optimizer) -> bool:
    return bool(optimizer.defaults.get("capturable"))


def _betas(optimizer: Optimizer) -> list[object]:
    return [group.get("betas") for group in optimizer.param_groups]


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _state_tensors(optimizer: Optimizer) -> list[Tensor]:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return [value for value in values if isinstance(value, Tensor)]


class OverlappedOptimizer(CombinedOptimizer):
    """Updates each bucket's parameters once it is reduced, while later ones are in flight.

    After Peng et al., "A Generic Communication Scheduler for Distributed DNN Training Acceleration"
    (ByteScheduler, 2019). The optimisers must treat each parameter alone, and skip no step.
    """

    _in_step = False  # between steps, passes are only trials

    def begin_step(self, lr: float, momentum: float) -> None:
        super().begin_step(lr, momentum)
        self._in_step = True

    def after_reduction(self, reduced: Future[Tensor], parameters: list[Tensor]) -> Future[Tensor]:
        def update(done: Future[Tensor]) -> Tensor:
            gradients = done.value()  # first, since it raises if the reduction failed
            self._update_bucket(set(parameters))
            return gradients

        return reduced.then(update) if self._in_step else reduced

    def stages(self) -> list[Stage]:
        return [Stage(self._end_step, capturable=False)]

    def _end_step(self) -> None:
        self._in_step = False

    def _update_bucket(self, bucket: set[Tensor]) -> None:
        """Runs on a thread of gloo's, or on a CUDA stream of its own."""
        for optimizer in self._optimizers:
            part = copy.copy(optimizer)  # shares the state
            part.param_groups = []
            for group in optimizer.param_groups:
                members = [parameter for parameter in group["params"] if parameter in bucket]
                if members:
                    part.param_groups.append(group | {"params": members})
            part.step()
