"""Sums steps' metrics over all ranks, logs them, and finds divergence and slow nodes.

Nothing here syncs with the host. A step's sum is started at once, copied to the host a step later,
and read a step after that. The same message carries each rank's flags to stop and to save, so all
ranks act at the same step.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from imagenet18.errors import Error
from training.devices.base import Device
from training.distributed.world import World
from training.events import EventWriter

Timestamps = tuple[Any, Any, Any]  # on the device's clock: begun, gradients computed, and reduced
_MOST_BAD_STEPS = 20
_STRAGGLER_STEPS = 30  # a node is judged over so many at a time
_STRAGGLER_RATIO, _STRAGGLER_SHARE = 1.25, 0.9
_COUNTERS = Path("/proc/net/dev")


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


def diverged(symptom: str) -> Error:
    return Error(
        f"training diverged: {symptom}. No checkpoint was written after that",
        "launch again with a lower learning rate or a longer warm-up; or from fp16, resume with "
        "`-- --precision bf16`",
    )


class MetricLogger:
    def __init__(
        self, events: EventWriter, print_freq: int, system_metrics: Callable[[], dict[str, float]]
    ) -> None:
        self._system_metrics = system_metrics
        self._events = events
        self._print_freq = print_freq
        self._bad_steps = 0
        self._node_seconds: list[list[float]] = []
        self._named: set[int] = set()
        self.schedule_fields: dict[str, int] = {}  # added to every step event
        self.begin_epoch(0, 0)

    def begin_epoch(self, epoch: int, steps: int) -> None:
        self._epoch, self._steps = epoch, steps
        self._epoch_sums = _Sums()
        self._unlogged = _Sums()
        self._last: StepMetrics | None = None

    def add(self, arrivals: list[StepMetrics], elapsed: float) -> None:
        for metrics in arrivals:
            self._epoch_sums.add(metrics)
            self._unlogged.add(metrics)
            self._last = metrics
            if metrics.step.number % self._print_freq == 0:
                self.flush(elapsed)
            self._check_divergence(metrics)
            self._check_stragglers(metrics)

    def add_seconds(self, seconds: float) -> None:
        for sums in (self._epoch_sums, self._unlogged):
            sums["seconds"] += seconds

    def flush(self, elapsed: float) -> None:
        """Logs the mean of the steps since the last line."""
        sums = self._unlogged
        self._unlogged = _Sums()
        last = self._last
        if not (sums["steps"] and last):
            return
        self._events.record(
            "step",
            epoch=self._epoch,
            **self.schedule_fields,
            step=last.step.number,
            steps=self._steps,
            lr=last.step.lr,
            momentum=last.step.momentum,
            loss_scale=last.loss_scale,
            seconds=sums["seconds"] / sums["steps"],
            data_seconds=sums["data_seconds"] / sums["steps"],
            network_seconds=sums["network_seconds"] / sums["steps"],
            images_seen=last.step.images_seen,
            elapsed=elapsed,
            **self._system_metrics(),
            **sums.means(),
        )

    def epoch_figures(self) -> dict[str, float]:
        sums = self._epoch_sums
        means = self._epoch_sums.means()
        waiting = sums["data_seconds"] + sums["network_seconds"]
        return {
            "train_loss": means["loss"],
            "train_top1": means["top1"],
            "images_per_second": means["images_per_second"],
            "skipped_steps": sums["skipped"],
            "data_seconds": sums["data_seconds"],
            "network_seconds": sums["network_seconds"],
            "compute_seconds": max(0, sums["seconds"] - waiting),
        }

    def _check_divergence(self, metrics: StepMetrics) -> None:
        finite = math.isfinite(metrics.loss)
        self._bad_steps = 0 if finite and not metrics.skipped else self._bad_steps + 1
        if self._bad_steps >= _MOST_BAD_STEPS:
            overflow = (
                f"gradients overflowed, at a loss scale of {metrics.loss_scale:g} in the end,"
            )
            raise diverged(
                f"{overflow if finite else 'the loss was not finite'} for {self._bad_steps} steps"
            )

    def _check_stragglers(self, metrics: StepMetrics) -> None:
        if len(metrics.node_seconds) < 2 or not all(metrics.node_seconds):
            return
        self._node_seconds.append(metrics.node_seconds)
        if len(self._node_seconds) < _STRAGGLER_STEPS:
            return
        seconds = np.array(self._node_seconds)
        self._node_seconds = []
        for node in set(range(seconds.shape[1])) - self._named:
            ratios = seconds[:, node] / np.median(np.delete(seconds, node, axis=1), axis=1)
            if np.mean(ratios > _STRAGGLER_RATIO) >= _STRAGGLER_SHARE:
                self._named.add(node)
                message = f"node {node} is steadily slow, at {np.median(ratios):.1f} x the others"
                self._events.record("warning", message=message, slow_node=node)


class _Sums(dict[str, float]):
    def __missing__(self, key: str) -> float:
        return 0

    def add(self, metrics: StepMetrics) -> None:
        step = metrics.step
        amounts = {
            "steps": 1,
            "images": step.images,
            "seconds": step.seconds,
            "data_seconds": step.data_seconds,
            "network_seconds": min(metrics.network_seconds, step.seconds),
        } | {key: getattr(metrics, key) for key in ("skipped", "loss", "top1", "top5")}
        for key, amount in amounts.items():
            self[key] += amount

    def means(self) -> dict[str, float]:
        images = self["images"] or math.nan
        return {
            "loss": self["loss"] / images,
            "top1": 100 * self["top1"] / images,
            "top5": 100 * self["top5"] / images,
            "images_per_second": images / (self["seconds"] or math.nan),
        }


class SystemMetrics:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._last = time.monotonic(), *_traffic()

    def read(self) -> dict[str, float]:
        """Returns memory, and mean traffic since the last call. EFA's traffic is not counted."""
        before = self._last
        self._last = (time.monotonic(), *_traffic())
        seconds, received, sent = (new - old for new, old in zip(self._last, before, strict=True))
        traffic = {"received_gbit": received * 8e-9 / seconds, "sent_gbit": sent * 8e-9 / seconds}
        return traffic | self._device.memory()


def _traffic() -> tuple[int, int]:
    lines = _COUNTERS.read_text().splitlines()[2:] if _COUNTERS.exists() else []
    rows = [line.partition(":")[2].split() for line in lines if not line.strip().startswith("lo:")]
    return sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)
