"""Each step's figures, summed over all ranks without making any of them wait.

A step's sum is started at once, copied to the host a step later, and read a step after that. The
same message carries each rank's wish to stop, so all ranks learn of it at the same step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from training.world import World


@dataclass(frozen=True)
class Step:
    """What the host knows of a step without asking the device."""

    number: int
    lr: float
    images: int  # over all ranks
    seconds: float
    data_seconds: float


@dataclass(frozen=True)
class Totals:
    step: Step
    loss: float  # summed over the step's images
    top1: float
    top5: float
    loss_scale: float
    stop: bool


class Tally:
    def __init__(self, world: World) -> None:
        self._world = world
        self._votes = torch.tensor([[0.0], [1.0]], dtype=torch.float64, device=world.device.target)
        self._summing: deque[tuple[Step, torch.Tensor, Callable[[], object]]] = deque()
        self._copying: deque[tuple[Step, Callable[[], list[float]]]] = deque()

    def add(
        self, step: Step, score: torch.Tensor, loss_scale: torch.Tensor, stop: bool
    ) -> list[Totals]:
        """Returns the totals of the step before last, once there is one."""
        ready = self._advance()
        message = torch.cat([score, loss_scale / self._world.size, self._votes[int(stop)]])
        self._summing.append((step, message, self._world.start_sum(message)))
        return ready

    def drain(self) -> list[Totals]:
        return self._advance() + self._advance()

    def _advance(self) -> list[Totals]:
        ready = []
        if self._copying:
            step, collect = self._copying.popleft()
            loss, top1, top5, loss_scale, votes = collect()
            ready.append(Totals(step, loss, top1, top5, loss_scale, votes > 0))
        if self._summing:
            step, message, wait = self._summing.popleft()
            wait()
            self._copying.append((step, self._world.device.download(message)))
        return ready
