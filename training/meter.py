"""Turns step totals into log lines and epoch figures, and watches the loss and the nodes."""

import math
from collections.abc import Callable

import numpy as np

from imagenet18.errors import Error
from training.journal import Journal
from training.tally import Totals

_HOPELESS_STEPS = 20
_LATE_STEPS = 30  # a node is judged over so many at a time
_LATE_RATIO, _LATE_SHARE = 1.25, 0.9


def diverged(symptom: str) -> Error:
    return Error(
        f"training diverged: {symptom}. No checkpoint was written after that",
        "launch again with a lower rate or a longer warm-up; or from fp16, resume with "
        "`-- --precision bf16`",
    )


class Meter:
    def __init__(
        self, journal: Journal, print_freq: int, gauges: Callable[[], dict[str, float]]
    ) -> None:
        self._gauges = gauges
        self._journal = journal
        self._print_freq = print_freq
        self._bad_steps = 0
        self._node_seconds: list[list[float]] = []
        self._named: set[int] = set()
        self.begin_epoch(0, 0)

    def begin_epoch(self, epoch: int, steps: int) -> None:
        self._epoch, self._steps = epoch, steps
        self._whole = _Sums()
        self._unlogged = _Sums()
        self._last: Totals | None = None

    def add(self, arrivals: list[Totals], elapsed: float) -> None:
        for totals in arrivals:
            self._whole.add(totals)
            self._unlogged.add(totals)
            self._last = totals
            if totals.step.number % self._print_freq == 0:
                self.flush(elapsed)
            self._watch_the_loss(totals)
            self._watch_the_nodes(totals)

    def add_seconds(self, seconds: float) -> None:
        for sums in (self._whole, self._unlogged):
            sums["seconds"] += seconds

    def flush(self, elapsed: float) -> None:
        """Logs the mean of the steps since the last line."""
        sums = self._unlogged
        self._unlogged = _Sums()
        if not (sums["steps"] and (last := self._last)):
            return
        self._journal.record(
            "step",
            epoch=self._epoch,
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
            **self._gauges(),
            **sums.means(),
        )

    def epoch_figures(self) -> dict[str, float]:
        sums = self._whole
        means = self._whole.means()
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

    def _watch_the_loss(self, totals: Totals) -> None:
        finite = math.isfinite(totals.loss)
        self._bad_steps = 0 if finite and not totals.skipped else self._bad_steps + 1
        if self._bad_steps >= _HOPELESS_STEPS:
            overflow = f"gradients overflowed, at a loss scale of {totals.loss_scale:g} in the end,"
            raise diverged(
                f"{overflow if finite else 'the loss was not finite'} for {self._bad_steps} steps"
            )

    def _watch_the_nodes(self, totals: Totals) -> None:
        if len(totals.node_seconds) < 2 or not all(totals.node_seconds):
            return
        self._node_seconds.append(totals.node_seconds)
        if len(self._node_seconds) < _LATE_STEPS:
            return
        seconds = np.array(self._node_seconds)
        self._node_seconds = []
        for node in set(range(seconds.shape[1])) - self._named:
            ratios = seconds[:, node] / np.median(np.delete(seconds, node, axis=1), axis=1)
            if np.mean(ratios > _LATE_RATIO) >= _LATE_SHARE:
                self._named.add(node)
                message = f"node {node} is steadily slow, at {np.median(ratios):.1f} x the others"
                self._journal.record("warning", message=message, slow_node=node)


class _Sums(dict[str, float]):
    def __missing__(self, key: str) -> float:
        return 0

    def add(self, totals: Totals) -> None:
        step = totals.step
        amounts = {
            "steps": 1,
            "images": step.images,
            "seconds": step.seconds,
            "data_seconds": step.data_seconds,
            "network_seconds": min(totals.network_seconds, step.seconds),
        } | {key: getattr(totals, key) for key in ("skipped", "loss", "top1", "top5")}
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
