"""Updates each bucket's parameters as soon as its reduction ends, while later ones are in flight.

After Peng et al., "A Generic Communication Scheduler for Distributed DNN Training Acceleration"
(ByteScheduler, 2019). The optimisers must treat each parameter alone, and no step can be skipped.
"""

import copy

from torch import Tensor

from training.engine.optimizer import CombinedOptimizer


class OverlappedOptimizer(CombinedOptimizer):
    # The parameters that this step has updated. None between steps, when passes are only trials.
    _updated: list[Tensor] | None = None

    def begin_step(self, lr: float, momentum: float) -> None:
        super().begin_step(lr, momentum)
        self._updated = []

    def on_reduced(self, parameters: list[Tensor]) -> None:
        """Updates one bucket. It runs on a thread of gloo's, or on a CUDA stream of its own."""
        if self._updated is None:
            return
        bucket = set(parameters)
        for optimizer in self._optimizers:
            part = copy.copy(optimizer)  # shares the state
            part.param_groups = [
                group | {"params": members}
                for group in optimizer.param_groups
                if (members := [parameter for parameter in group["params"] if parameter in bucket])
            ]
            part.step()
        self._updated.extend(parameters)

    def step(self) -> None:
        """Updates what was in no bucket, as in a single process or a frozen epoch."""
        for parameter in self._updated or []:
            parameter.grad = None
        self._updated = None
        super().step()
