"""Bilinear resizing that is as smooth as Pillow's, at OpenCV's speed.

Pillow widens its filter when it shrinks an image. OpenCV does not, and so aliases. Blurring first,
by just the width that is missing, makes up the difference.
"""

import math
from functools import cache

import cv2

from training.data.source import Pixels

cv2.setNumThreads(0)  # the loader's processes already fill the cores

_STEPS = 16  # ratios are rounded to one part in so many, so that their blurs can be remembered


def harmless_ratio(resolution: str) -> float:
    """How far an image can shrink with no blur. A photograph packed small is already smooth."""
    return 1.7 if resolution.isdecimal() and int(resolution) <= 192 else 1.25


def resize(crop: Pixels, out: Pixels, flip: bool, harmless: float) -> None:
    height, width = out.shape[:2]
    across, down = crop.shape[1] / width, crop.shape[0] / height
    smooth = crop
    if across > harmless or down > harmless:
        (columns, sideways) = _blur(int(across * _STEPS))
        (rows, upright) = _blur(int(down * _STEPS))
        smooth = cv2.GaussianBlur(crop, (columns, rows), sideways, None, upright)  # type: ignore[assignment]
    cv2.resize(smooth, (width, height), out, interpolation=cv2.INTER_LINEAR)
    if flip:
        cv2.flip(out, 1, out)


@cache
def _blur(steps: int) -> tuple[int, float]:
    """The taps and the sigma. A triangle `ratio` wide has a variance of ratio squared over six."""
    variance = (((steps + 0.5) / _STEPS) ** 2 - 1) / 6
    if variance < 0.02:
        return 1, 1.0
    if variance < 0.6:  # the sigma whose three taps have that variance
        return 3, math.sqrt(-0.5 / math.log(variance / 2 / (1 - variance)))
    return 2 * math.ceil(2 * math.sqrt(variance)) + 1, math.sqrt(variance)
