"""Updates each bucket's parameters as soon as its reduction ends, while later ones are in flight.

After Peng et al., "A Generic Communication Scheduler for Distributed DNN Training Acceleration"
(ByteScheduler, 2019). The optimisers must treat each parameter alone, and no step can be skipped.
"""

import copy

from torch import Tensor
from torch.futures import Future

from training.engine.optimizer import CombinedOptimizer
from training.optimizers import Stage


class OverlappedOptimizer(CombinedOptimizer):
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
            part.param_groups = [
                group | {"params": members}
                for group in optimizer.param_groups
                if (members := [parameter for parameter in group["params"] if parameter in bucket])
            ]
            part.step()
