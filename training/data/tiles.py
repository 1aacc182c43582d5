"""Makes a training crop quickly: from JPEGs of which any rectangle can be decoded alone.

A random crop covers under half of its image, on average. With a restart marker after every
16 x 16 tile, each tile's bytes stand on their own, so the tiles under a crop can be spliced into
a smaller JPEG, and the rest never decoded. A record is an ordinary JPEG file, and then a table of
each tile's length.
"""

import io
import math
import struct
from functools import cache

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from training.data.source import Pixels

TILE = 16
QUALITY = 90
_END_OF_IMAGE = 0xD9
_FIRST_RESTART = 0xD0
# Each marker with the length that it has for three channels.
_START_OF_FRAME, _START_OF_SCAN = b"\xff\xc0\x00\x11", b"\xff\xda\x00\x0c"

cv2.setNumThreads(0)  # the loader's processes already fill the cores

_STEPS = 16  # ratios are rounded to one part in so many, so that their kernels can be cached
# By shrink ratio, the multiple of the missing variance that gives photographs Pillow's edge energy.
_SMOOTH_GAINS = {1.1: 1.55, 1.2: 1.5, 1.4: 1.25, 1.6: 1.15, 2.0: 1.0, 2.3: 1.09}


def encode(picture: Image.Image) -> bytes:
    bare = Image.frombytes("RGB", picture.size, picture.tobytes())  # with no metadata to carry over
    file = io.BytesIO()
    bare.save(file, "JPEG", quality=QUALITY, subsampling="4:2:0", restart_marker_blocks=1)
    jpeg = file.getvalue()
    start = jpeg.index(_START_OF_SCAN) + len(_START_OF_SCAN) + 10
    scan = np.frombuffer(jpeg, np.uint8, offset=start)
    # Within the scan, 0xFF is followed by zero unless it is a marker; one ends each tile.
    ends = np.flatnonzero((scan[:-1] == 0xFF) & (scan[1:] != 0)) + 2
    if len(ends) != _count(picture.width) * _count(picture.height):
        raise RuntimeError("this Pillow does not write restart markers; upgrade it")
    return jpeg + np.diff(ends, prepend=0).astype("<u2").tobytes()


def jpeg_of(record: memoryview, width: int, height: int) -> memoryview:
    return record[: -2 * _count(width) * _count(height)]


def crop(record: memoryview, width: int, height: int, box: list[int], scratch: Pixels) -> Pixels:
    """Returns the pixels of `box`, as a view of `scratch` if they fit there."""
    pixels, x, y = decode(record, width, height, box, scratch)
    return pixels[box[1] - y : box[3] - y, box[0] - x : box[2] - x]


def decode(
    record: memoryview, width: int, height: int, box: list[int], scratch: Pixels, shrink: int = 1
) -> tuple[Pixels, int, int]:
    """Decodes the tiles under `box`; also returns their corner. `shrink` is 1, 2, 4 or 8."""
    columns = _count(width)
    rows = _count(height)
    # A pixel's colour is blended with its neighbour's. With that neighbour decoded too, every
    # pixel of the box is exactly what it would be in the whole image.
    left, top = max(box[0] - 1, 0) // TILE, max(box[1] - 1, 0) // TILE
    right = min(box[2] // TILE + 1, columns)
    bottom = min(box[3] // TILE + 1, rows)

    table_at = len(record) - 2 * columns * rows
    lengths = np.frombuffer(record, "<u2", offset=table_at).reshape(rows, columns)
    ends = lengths.cumsum(dtype=np.int32).reshape(rows, columns)
    header_length = table_at - int(ends[-1, -1])
    chosen = lengths[top:bottom, left:right]
    stops = (ends[top:bottom, right - 1] + header_length).tolist()
    starts = (ends[top:bottom, left] - chosen[:, 0] + header_length).tolist()
    spliced = bytearray().join(
        [record[:header_length], *(record[a:b] for a, b in zip(starts, stops, strict=True))]
    )

    markers = np.frombuffer(spliced, np.uint8, offset=header_length - 1)
    markers[chosen.cumsum()] = _restarts(chosen.size.bit_length())[: chosen.size]
    spliced[-1] = _END_OF_IMAGE
    shape = min(bottom * TILE, height) - top * TILE, min(right * TILE, width) - left * TILE
    struct.pack_into(">HH", spliced, spliced.index(_START_OF_FRAME) + 5, *shape)
    least = {}
    if shrink > 1:
        least = {"min_height": -(-shape[0] // shrink), "min_width": -(-shape[1] // shrink)}
    room = scratch if len(scratch) >= shape[0] * shape[1] * 3 else None
    return simplejpeg.decode_jpeg(spliced, buffer=room, **least), left * TILE, top * TILE


def _count(length: int) -> int:
    return -(-length // TILE)


@cache
def _restarts(bits: int) -> Pixels:
    """Numbers the restart markers, which must count from 0 to 7 and wrap around."""
    return (_FIRST_RESTART + np.arange(1 << bits) % 8).astype(np.uint8)


def harmless_ratio(resolution: str) -> float:
    """Returns how far an image may shrink unblurred. One packed small is smooth already."""
    return 1.7 if resolution.isdecimal() and int(resolution) <= 192 else 1.25


def resize(crop: Pixels, out: Pixels, flip: bool, harmless: float, smooth: bool) -> None:
    """Resizes bilinearly, close to Pillow's result and at OpenCV's speed.

    Pillow widens its filter when it shrinks an image. OpenCV does not, and so aliases. Blurring
    first, by the width that is missing, makes up most of the difference. A `smooth` resize always
    blurs, and slightly more, so that its crops are as sharp as validation's, which Pillow resizes.
    """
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
