"""Fits the estimate's five costs, and tests each record against a fit made without it.

    python -m benchmarks.fit_estimate FOLDER

FOLDER holds fastai_resnet50_p3_{4,8,16}_machine_pytorch.tsv, from ImageNet/train in
stanford-futuredata/dawn-bench-entries.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.estimate import Costs, epoch_seconds, terms
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch, resolve

RECORDS = (4, 8, 16)
# The 4-machine record's timings jump at these epochs, not at the shipped schedule's.
PHASES_AS_RUN = {4: (0, 7, 13, 27)}
# Steady epochs of a third party's DAWNBench entry, on one machine of 8 V100s.
ONE_MACHINE_SECONDS = {1: 90.4, 14: 253.5, 26: 451.7}


@dataclass(frozen=True)
class Run:
    epochs: tuple[Epoch, ...]
    seconds: list[float]
    top5: list[float]

    @property
    def seconds_to_93(self) -> float:
        return sum(self.seconds[: next(n for n, top5 in enumerate(self.top5, 1) if top5 >= 93)])


def read_runs(folder: Path) -> dict[int, Run]:
    runs = {}
    for machines in RECORDS:
        rows = np.loadtxt(folder / f"fastai_resnet50_p3_{machines}_machine_pytorch.tsv", skiprows=1)
        schedule = load_schedule(str(machines))
        if starts := PHASES_AS_RUN.get(machines):
            data = (replace(phase, start=n) for phase, n in zip(schedule.data, starts, strict=True))
            schedule = replace(schedule, data=tuple(data))
        seconds = np.diff(rows[:, 1], prepend=0) * 3600
        runs[machines] = Run(resolve(schedule, 8 * machines), seconds.tolist(), rows[:, 3].tolist())
    return runs


def fit(runs: dict[int, Run]) -> Costs:
    """Least squares on each epoch's relative error, with no cost below zero."""
    alone = resolve(load_schedule("1"), 8)
    samples = [(alone[number], 1, seconds) for number, seconds in ONE_MACHINE_SECONDS.items()]
    for machines, run in runs.items():
        samples += [(e, machines, s) for e, s in zip(run.epochs, run.seconds, strict=False)]
    rows = [np.array(terms(e, IMAGENET_TRAIN_IMAGES, machines)) / s for e, machines, s in samples]
    return Costs(*nnls(np.array(rows), np.ones(len(rows)))[0].tolist())


def seconds_to_target(machines: int, costs: Costs) -> float:
    """Through the first epoch at the last size, as a plan assumes."""
    schedule = load_schedule(str(machines))
    epochs = resolve(schedule, 8 * machines)[: schedule.data[-1].start + 1]
    return sum(epoch_seconds(epoch, IMAGENET_TRAIN_IMAGES, machines, costs) for epoch in epochs)


if __name__ == "__main__":
    all_runs = read_runs(Path(sys.argv[1]))
    print(fit(all_runs))
    for size, record in all_runs.items():
        predicted = seconds_to_target(size, fit({m: r for m, r in all_runs.items() if m != size}))
        error = predicted / record.seconds_to_93 - 1
        print(
            f"{size:>2} machines: {predicted:.0f} s for {record.seconds_to_93:.0f} s ({error:+.1%})"
        )
