"""Shows a schedule as a table of phases, a table of epochs and a curve."""

import math
from itertools import groupby
from typing import Any

from imagenet18.formats.pack import FULL, resolution_of
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch
from imagenet18.text import print_table, say

_CURVE_WIDTH, _CURVE_HEIGHT = 68, 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def epoch_row(epoch: Epoch, images: int = IMAGENET_TRAIN_IMAGES) -> dict[str, Any]:
    steps = epoch.steps(images)
    return {
        "epoch": epoch.number,
        "size": epoch.data.size,
        "batch": epoch.batch,
        "trndir": epoch.data.trndir,
        "min_scale": epoch.data.min_scale,
        "rect_val": epoch.data.rect_val,
        "global_batch": epoch.global_batch,
        "steps": steps,
        "frozen": epoch.frozen,
        "lr_first": epoch.lr(1, steps),
        "lr_last": epoch.lr(steps, steps),
    }


def print_phases(epochs: tuple[Epoch, ...], images: int | None, no_crop: bool) -> None:
    """Prints a row for each span of epochs with the same data phase and learning-rate phase."""
    rows = []
    for _, group in groupby(epochs, key=lambda e: (e.data, e.lr_phase, e.frozen, e.warmup_steps)):
        first, *rest = group
        last = rest[-1] if rest else first
        steps = first.steps(images or IMAGENET_TRAIN_IMAGES)
        lrs = dict.fromkeys(f"{lr:.3g}" for lr in (first.lr(1, steps), last.lr(steps, steps)))
        in_passes = f"{first.passes} x {math.ceil(first.batch / first.passes)}"
        rows.append(
            [
                f"{first.number}-{last.number}" if rest else first.number,
                first.data.size,
                f"{first.global_batch:,}",
                in_passes if first.passes > 1 else first.batch,
                steps if images else None,
                " to ".join(lrs) + (", head only" if first.frozen else ""),
                _source(first.data.trndir),
                "centre" if no_crop else f"{first.data.min_scale:.0%}+",
                "rect" if first.data.rect_val else "square",
            ]
        )
    headings = ["epochs", ">px", ">batch", ">per GPU", ">steps", "learning rate"]
    print_table([*headings, "source", "crop", "val"], rows, skip_empty=True)


def _source(variant: str) -> str:
    side = resolution_of(variant)
    return variant or side if side == FULL else f"{side} px"


def print_lr_curve(epochs: tuple[Epoch, ...]) -> None:
    lrs = []
    for column in range(_CURVE_WIDTH):
        number, part = divmod((column + 0.5) * len(epochs) / _CURVE_WIDTH, 1)
        lrs.append(epochs[int(number)].lr(round(part * 1000), 1000))
    peak = max(epoch.lr(step, 1000) for epoch in epochs for step in (1, 1000))
    heights = [max(1, round(8 * _CURVE_HEIGHT * lr / (peak or 1))) for lr in lrs]
    labels = {0: "0", _CURVE_HEIGHT - 1: f"{peak:.3g}"}
    for row in reversed(range(_CURVE_HEIGHT)):
        label = labels.get(row, "")
        bars = "".join(_EIGHTHS[min(8, max(0, height - 8 * row))] for height in heights)
        say(f"{label:>8} │{bars}".rstrip())
    say(f"{'epoch':>8}  0{len(epochs):>{_CURVE_WIDTH - 1}}")
