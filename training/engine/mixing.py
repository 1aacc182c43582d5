"""Mixup and CutMix: each image is mixed with the one at the opposite end of its batch."""

import math

import numpy as np
from torch import Tensor


def mix(images: Tensor, mixup: float, cutmix: float, seed: int) -> tuple[Tensor, float]:
    """Returns the mixed images, and the share of each that is its own.

    With both alphas above zero, a batch gets one or the other with equal chance.
    """
    random = np.random.RandomState(seed)
    if not cutmix or (mixup and random.rand() < 0.5):
        own = float(random.beta(mixup, mixup))
        own = max(own, 1 - own)  # the same mixtures, and training accuracy keeps a meaning
        return images.lerp(images.flip(0), 1 - own), own
    height, width = images.shape[2:]
    side = math.sqrt(1 - random.beta(cutmix, cutmix))
    top, bottom = _span(height, side, random.rand())
    left, right = _span(width, side, random.rand())
    box = images[:, :, top:bottom, left:right]
    box.copy_(box.flip(0))
    return images, 1 - (bottom - top) * (right - left) / (height * width)


def _span(length: int, share: float, centre: float) -> tuple[int, int]:
    start, end = (round(length * (centre + sign * share / 2)) for sign in (-1, 1))
    return max(start, 0), min(end, length)
