"""Bilinear resizing close to Pillow's, at OpenCV's speed.

Pillow widens its filter when it shrinks an image. OpenCV does not, and so aliases. Blurring first,
by the width that is missing, makes up most of the difference. A `smooth` resize always blurs, and
slightly more, so that its crops are as sharp as validation's, which Pillow resizes.
"""

import math
from functools import cache

import cv2
import numpy as np

from training.data.source import Pixels

cv2.setNumThreads(0)  # the loader's processes already fill the cores

_STEPS = 16  # ratios are rounded to one part in so many, so that their kernels can be cached
# By shrink ratio, the multiple of the missing variance that gives photographs Pillow's edge energy.
_SMOOTH_GAINS = {1.1: 1.55, 1.2: 1.5, 1.4: 1.25, 1.6: 1.15, 2.0: 1.0, 2.3: 1.09}


def harmless_ratio(resolution: str) -> float:
    """Returns how far an image may shrink unblurred. One packed small is smooth already."""
    return 1.7 if resolution.isdecimal() and int(resolution) <= 192 else 1.25


def resize(crop: Pixels, out: Pixels, flip: bool, harmless: float, smooth: bool) -> None:
    height, width = out.shape[:2]
    across, down = crop.shape[1] / width, crop.shape[0] / height
    blurred = crop
    if max(across, down) > (1 if smooth else harmless):
        (columns, sideways) = _blur(int(across * _STEPS), smooth)
        (rows, upright) = _blur(int(down * _STEPS), smooth)
        blurred = cv2.GaussianBlur(crop, (columns, rows), sideways, None, upright)  # type: ignore[assignment]
    cv2.resize(blurred, (width, height), out, interpolation=cv2.INTER_LINEAR)
    if flip:
        cv2.flip(out, 1, out)


@cache
def _blur(steps: int, smooth: bool) -> tuple[int, float]:
    """Returns the taps and the sigma. A triangle `ratio` wide has a variance of ratio^2 / 6."""
    ratio = (steps + 0.5) / _STEPS
    variance = (ratio**2 - 1) / 6
    if smooth:
        variance *= float(np.interp(ratio, list(_SMOOTH_GAINS), list(_SMOOTH_GAINS.values())))
    if variance < 0.015:
        return 1, 1.0
    if variance < 0.6:  # the sigma whose three taps have that variance
        return 3, math.sqrt(-0.5 / math.log(variance / 2 / (1 - variance)))
    return 2 * math.ceil(2 * math.sqrt(variance)) + 1, math.sqrt(variance)
