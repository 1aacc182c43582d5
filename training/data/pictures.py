"""Any image file to RGB pixels, through Pillow. EXIF orientation is ignored, as in torchvision."""

import errno
import stat
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from imagenet18.errors import Error
from training.data.names import is_unreadable_image
from training.data.source import Crops, Pixels

MAX_PIXELS = 150_000_000
_DAMAGE_FIX = "replace or remove it; `launch` and `eval` leave it out with --skip-bad"
_BILINEAR = Image.Resampling.BILINEAR

# Judged by content, whatever the name says. Pillow would hand some other formats to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # bad metadata around good pixels


class DamagedImageError(Error):
    def __init__(self, problem: str, fix: str = _DAMAGE_FIX) -> None:
        super().__init__(problem, fix)


@contextmanager
def opened(file: str | IO[bytes], name: str) -> Iterator[Image.Image]:
    """Reads only the header. Whatever goes wrong in the block is reported under `name`."""
    try:
        if isinstance(file, str) and not stat.S_ISREG(Path(file).stat().st_mode):
            raise OSError(errno.EINVAL, "not a regular file")  # a FIFO's open would never return
        with Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise DamagedImageError(f"{name}: over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        if is_unreadable_image(name):
            raise DamagedImageError(f"{name}: unsupported format; convert it to JPEG") from None
        raise DamagedImageError(f"{name}: damaged, or not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise DamagedImageError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def read_rgb(file: str | IO[bytes], name: str) -> Image.Image:
    """Decodes a whole file. Damage is reported under `name`."""
    with opened(file, name) as picture:
        return to_rgb(picture)


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    return picture.convert("RGB")


def paint(pictures: Iterable[Image.Image], crops: Crops, out: Pixels) -> None:
    for number, (picture, box) in enumerate(zip(pictures, crops.boxes.tolist(), strict=True)):
        if crops.resized is None:
            stretch(picture, box, crops.flips[number], out[number])
        else:
            resized = picture.resize(crops.resized[number].tolist(), _BILINEAR)
            out[number] = np.asarray(resized.crop(box))


def stretch(picture: Image.Image, box: Any, flip: bool, canvas: Pixels) -> None:
    """Resizes `box` onto the canvas. Its edges may fall between pixels."""
    crop = picture.resize((canvas.shape[1], canvas.shape[0]), _BILINEAR, box)
    canvas[:] = np.asarray(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else crop)
