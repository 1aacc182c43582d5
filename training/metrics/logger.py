"""Logs step metrics, sums them for each epoch, and detects divergence and slow nodes."""

import math
from collections.abc import Callable

import numpy as np

from imagenet18.errors import Error
from training.metrics.async_metrics import StepMetrics
from training.metrics.events import EventWriter

_MOST_BAD_STEPS = 20
_STRAGGLER_STEPS = 30  # a node is judged over so many at a time
_STRAGGLER_RATIO, _STRAGGLER_SHARE = 1.25, 0.9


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
        if not (sums["steps"] and (last := self._last)):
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
