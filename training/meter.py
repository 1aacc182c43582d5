"""Turns the stream of step totals into log lines, epoch figures and the decision to give up."""

import math
from typing import Any

from imagenet18.errors import Error
from training.journal import Journal
from training.tally import Totals

_HOPELESS_STEPS = 20


def diverged(symptom: str) -> Error:
    return Error(
        f"training diverged: {symptom}. The checkpoints hold the last good state",
        "lower the rate or lengthen the warm-up; in fp16, drop --loss-scale or try bf16",
    )


class Meter:
    def __init__(self, journal: Journal, print_freq: int) -> None:
        self._journal = journal
        self._print_freq = print_freq
        self._bad_steps = 0
        self.images_seen = 0
        self.begin_epoch(0, 0)

    def begin_epoch(self, epoch: int, steps: int) -> None:
        self._epoch, self._steps = epoch, steps
        self._whole: list[Totals] = []
        self._unlogged: list[Totals] = []

    def add(self, arrivals: list[Totals], elapsed: float) -> None:
        for totals in arrivals:
            self._whole.append(totals)
            self._unlogged.append(totals)
            self.images_seen += totals.step.images
            if totals.step.number % self._print_freq == 0:
                self.flush(elapsed)
            self._bad_steps = 0 if math.isfinite(totals.loss) else self._bad_steps + 1
            if self._bad_steps >= _HOPELESS_STEPS:
                raise diverged(f"the loss was not finite for {self._bad_steps} steps")

    def flush(self, elapsed: float) -> None:
        """Logs the mean of the steps since the last line."""
        steps, self._unlogged = self._unlogged, []
        if not steps:
            return
        last, means = steps[-1], _means(steps)
        self._journal.record(
            "step",
            epoch=self._epoch,
            step=last.step.number,
            steps=self._steps,
            lr=last.step.lr,
            loss_scale=last.loss_scale,
            seconds=sum(totals.step.seconds for totals in steps) / len(steps),
            data_seconds=sum(totals.step.data_seconds for totals in steps) / len(steps),
            images_seen=self.images_seen,
            elapsed=elapsed,
            **means,
        )

    def epoch_figures(self) -> dict[str, Any]:
        means = _means(self._whole)
        waiting = sum(totals.step.data_seconds for totals in self._whole)
        return {
            "train_loss": means["loss"],
            "train_top1": means["top1"],
            "images_per_second": means["images_per_second"],
            "data_seconds": waiting,
            "compute_seconds": sum(totals.step.seconds for totals in self._whole) - waiting,
            "images_seen": self.images_seen,
        }


def _means(steps: list[Totals]) -> dict[str, float]:
    images = sum(totals.step.images for totals in steps) or math.nan
    return {
        "loss": sum(totals.loss for totals in steps) / images,
        "top1": 100 * sum(totals.top1 for totals in steps) / images,
        "top5": 100 * sum(totals.top5 for totals in steps) / images,
        "images_per_second": images / (sum(totals.step.seconds for totals in steps) or math.nan),
    }
