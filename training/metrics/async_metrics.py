"""Sums each step's metrics over all ranks, without a host sync.

A step's sum is started at once, copied to the host a step later, and read a step after that. The
same message carries each rank's flags to stop and to save, so all ranks act at the same step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from training.distributed.world import World

Timestamps = tuple[Any, Any, Any]  # on the device's clock: begun, gradients computed, and reduced


@dataclass(frozen=True)
class Step:
    """What the host knows of a step without asking the device."""

    number: int  # in its epoch
    overall: int
    lr: float
    momentum: float
    images: int  # over all ranks
    images_seen: int
    seconds: float
    data_seconds: float
    timestamps: Timestamps


@dataclass(frozen=True)
class StepMetrics:
    step: Step
    loss: float  # summed over the step's images
    top1: float
    top5: float
    skipped: bool
    loss_scale: float
    stop: bool
    save: bool
    # These two are a few steps older: a GPU's clock cannot be read until it has caught up.
    network_seconds: float
    node_seconds: list[float]  # each node's own work, waiting aside


class AsyncMetrics:
    def __init__(self, world: World) -> None:
        self._world = world
        self._summing: deque[tuple[Step, torch.Tensor, Callable[[], object]]] = deque()
        self._copying: deque[tuple[Step, Callable[[], list[float]]]] = deque()
        self._timings = np.zeros(1 + world.machines)

    def add(
        self, step: Step, score: torch.Tensor, scaling: torch.Tensor, stop: bool, save: bool
    ) -> list[StepMetrics]:
        """Returns the metrics of the step before last, once there is one."""
        ready = self._advance()
        from_host = self._world.device.upload(np.array([stop, save, *self._timings]))
        message = torch.cat([score, scaling, from_host])
        self._summing.append((step, message, self._world.all_reduce_async(message)))
        return ready

    def drain(self) -> list[StepMetrics]:
        return self._advance() + self._advance()

    def _advance(self) -> list[StepMetrics]:
        ready = [self._read(*self._copying.popleft())] if self._copying else []
        if self._summing:
            step, message, wait = self._summing.popleft()
            wait()
            self._copying.append((step, self._world.device.download(message)))
        return ready

    def _read(self, step: Step, collect: Callable[[], list[float]]) -> StepMetrics:
        loss, top1, top5, skipped, scale, stop, save, network, *nodes = collect()
        # The device has passed this step's timestamps, so its timings can go in the next message.
        world = self._world
        scale /= world.size  # every rank added the same
        begun, computed, reduced = step.timestamps
        if world.distributed:
            self._timings[0] = world.device.between(computed, reduced) / world.size
        self._timings[1 + world.node] = world.device.between(begun, computed) / world.local_size
        return StepMetrics(
            step, loss, top1, top5, skipped > 0, scale, stop > 0, save > 0, network, nodes
        )
