"""The geometry of augmentation and validation, a batch at a time. No pixel is touched here."""

import numpy as np
from numpy.typing import NDArray

from training.data.source import Crops, Integers

VALIDATION_MARGIN = 1.14  # the short side is resized to this many times the crop
_RATIOS = (3 / 4, 4 / 3)
_ATTEMPTS = 10
DRAWS = 2 * _ATTEMPTS + 3


def draws(seed: int, epoch: int, indices: Integers) -> NDArray[np.float64]:
    """Returns uniform numbers for each image, from the arguments alone (SplitMix64)."""
    key = _mix(np.array([seed << 32 | epoch], dtype=np.uint64))
    counters = indices.astype(np.uint64)[:, None] * DRAWS + np.arange(DRAWS, dtype=np.uint64)
    bits = _mix(np.add(key, counters * np.uint64(0x9E3779B97F4A7C15), dtype=np.uint64))
    return (bits >> np.uint64(11)) / 2.0**53


def random_boxes(sizes: Integers, min_scale: float, drawn: NDArray[np.float64]) -> Integers:
    """torchvision's random resized crop: the first of ten tries that fits, else the centre."""
    width, height = sizes[:, :1], sizes[:, 1:]
    area = width * height * (min_scale + (1 - min_scale) * drawn[:, :_ATTEMPTS])
    ratio = _RATIOS[0] * (_RATIOS[1] / _RATIOS[0]) ** drawn[:, _ATTEMPTS : 2 * _ATTEMPTS]
    tries = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2))).astype(np.int64)
    fits = np.all((tries > 0) & (tries <= sizes[:, None]), axis=2)
    fitted = fits.any(axis=1, keepdims=True)

    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * _RATIOS[1]).astype(np.int64))
    extent = np.where(fitted, tries[np.arange(len(sizes)), fits.argmax(axis=1)], largest)
    slack = sizes - extent
    corner = np.where(fitted, (drawn[:, -3:-1] * (slack + 1)).astype(np.int64), slack // 2)
    return np.hstack([corner, corner + extent])


def training_crops(
    sizes: Integers, drawn: NDArray[np.float64], min_scale: float | None, flip: bool
) -> Crops:
    """Chooses boxes and flips. Without a `min_scale`, each box is the central square."""
    flips = (drawn[:, -1] < 0.5) & flip
    if min_scale is not None:
        return Crops(random_boxes(sizes, min_scale, drawn), flips)
    side = sizes.min(axis=1, keepdims=True)
    corner = (sizes - side) // 2
    return Crops(np.hstack([corner, corner + side]), flips)


def centre_crops(sizes: Integers, short_side: int, height: int, width: int) -> Crops:
    """Resize the short side, then crop the centre, with torchvision's rounding and padding."""
    resized = short_side * sizes // sizes.min(axis=1, keepdims=True)
    wanted = np.array([width, height])
    slack = resized - wanted
    corner = np.where(slack < 0, -(-slack // 2), np.rint(slack / 2)).astype(np.int64)
    return Crops(np.hstack([corner, corner + wanted]), np.zeros(len(sizes), np.bool_), resized)


def rectangular_groups(sizes: Integers, size: int, batch: int) -> list[tuple[Integers, int, int]]:
    """Groups images by aspect ratio, tallest first. Each group has a height and a width."""
    ratios = [round(width / height, 5) for width, height in sizes.tolist()]
    order = np.argsort(ratios, kind="stable")
    groups = []
    for start in range(0, len(order), batch):
        members = order[start : start + batch]
        # The roundings are the original's. They make a 4:3 group 376 wide, not 384.
        ratio = round(float(np.mean([ratios[index] for index in members])), 5)
        long_side = max(size, int(size / ratio if ratio < 1 else size * ratio) // 8 * 8)
        groups.append((members, long_side, size) if ratio < 1 else (members, size, long_side))
    return groups


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
