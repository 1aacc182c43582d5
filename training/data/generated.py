"""Datasets that need no files: `demo` can be learned, and `synthetic` only costs time."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from imagenet18.formats.pack import resolution_of
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES
from training.data import pictures, tiles
from training.data.source import Crops, Dataset, Images, Integers, Part, Pixels, Split
from training.data.tiles import harmless_ratio, resize

# Each looks the same in a mirror, since training flips them.
_SHAPES = (
    "bars", "columns", "cross", "disc", "dots", "frame", "plus", "ring", "square", "triangle",
)  # fmt: skip
_DEMO_SIZES = np.array([(48, 48), (64, 48), (48, 64), (56, 48), (48, 56), (72, 48), (48, 52)])
_COMMONEST_SIZE = (500, 375)  # in ImageNet
_GRAIN = 0.06  # which gives the bytes a pixel that ImageNet's photographs have
_DEMO_IMAGES: dict[Split, int] = {"train": 2560, "validation": 500}


def open_demo(wanted: Collection[Part]) -> Dataset:
    parts: dict[Part, Images] = {
        (split, variant): _DemoImages(split, np.arange(_DEMO_IMAGES[split]) % len(_SHAPES))
        for split, variant in wanted
    }
    return Dataset(list(_SHAPES), parts)


def open_synthetic(
    wanted: Collection[Part], train_images: int = IMAGENET_TRAIN_IMAGES, classes: int = 1000
) -> Dataset:
    counts = {"train": train_images, "validation": IMAGENET_VAL_IMAGES}
    images = {split: _Noise(np.arange(count) % classes) for split, count in counts.items()}
    return Dataset([str(label) for label in range(classes)], {p: images[p[0]] for p in wanted})


def open_jpegs(wanted: Collection[Part], train_images: int, classes: int) -> Dataset:
    """Like `synthetic`, but each training image costs what one of a pack of ImageNet does."""
    dataset = open_synthetic(wanted, train_images, classes)
    jpegs: dict[Part, Images] = {
        (split, variant): _Jpegs(images.labels, resolution_of(variant))
        for (split, variant), images in dataset.parts.items()
        if split == "train"
    }
    return replace(dataset, parts=dataset.parts | jpegs)


@dataclass(frozen=True)
class _DemoImages:
    """A light shape on a dark ground, in random colours, at a random size and place."""

    split: Split
    labels: Integers

    def sizes(self, indices: Integers) -> Integers:
        return np.asarray(_DEMO_SIZES[indices % len(_DEMO_SIZES)])

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        pictures.paint(map(self._draw, indices.tolist()), crops, out)

    def _draw(self, index: int) -> Image.Image:
        chance = random.Random(f"{self.split} {index}")
        width, height = _DEMO_SIZES[index % len(_DEMO_SIZES)].tolist()
        ground, ink = (tuple(chance.randint(low, low + 110) for _ in "rgb") for low in (0, 145))
        picture = Image.new("RGB", (width, height), ground)
        side = chance.randint(24, 34)
        corner = tuple((length - side) // 2 + chance.randint(-4, 4) for length in (width, height))
        picture.paste(ink, (corner[0], corner[1]), _stencil(_SHAPES[self.labels[index]], side))
        return picture


@cache
def _stencil(shape: str, side: int) -> Image.Image:
    stencil = Image.new("L", (100, 100))
    pen = ImageDraw.Draw(stencil)
    whole = (0, 0, 99, 99)
    thirds = (10, 50, 90)
    strokes = {
        "bars": [(0, at, 99, at) for at in thirds],
        "columns": [(at, 0, at, 99) for at in thirds],
        "cross": [whole, (0, 99, 99, 0)],
        "plus": [(0, 50, 99, 50), (50, 0, 50, 99)],
    }
    for stroke in strokes.get(shape, []):
        pen.line(stroke, fill=255, width=18)
    if shape in ("disc", "ring"):
        pen.ellipse(whole, fill=255 if shape == "disc" else 0, outline=255, width=16)
    if shape in ("square", "frame"):
        pen.rectangle(whole, fill=255 if shape == "square" else 0, outline=255, width=16)
    if shape == "triangle":
        pen.polygon([(50, 0), (0, 99), (99, 99)], fill=255)
    if shape == "dots":
        for x, y in ((0, 0), (0, 64), (64, 0), (64, 64)):
            pen.ellipse((x, y, x + 35, y + 35), fill=255)
    return stencil.resize((side, side), Image.Resampling.BILINEAR)


@dataclass(frozen=True)
class _Noise:
    labels: Integers

    def sizes(self, indices: Integers) -> Integers:
        return np.tile(_COMMONEST_SIZE, (len(indices), 1))

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        noise = _noise(*out.shape[1:3])
        np.take(noise, indices, axis=0, out=out, mode="wrap")


@cache
def _noise(height: int, width: int) -> Pixels:
    return np.random.default_rng(0).integers(256, size=(7, height, width, 3), dtype=np.uint8)


class _Jpegs:
    """Clouds of noise, which compress about as photographs do, stored as a pack stores them."""

    def __init__(self, labels: Integers, resolution: str) -> None:
        self.labels = labels
        self._harmless = harmless_ratio(resolution)
        width, height = _COMMONEST_SIZE
        short_side = int(resolution) if resolution.isdecimal() else height
        self._size = width * short_side // height, short_side
        self._records = [tiles.encode(_clouds(self._size, seed)) for seed in range(7)]
        self._scratch = np.empty(3 * self._size[0] * self._size[1], np.uint8)

    def sizes(self, indices: Integers) -> Integers:
        return np.tile(self._size, (len(indices), 1))

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        drawn = zip(indices.tolist(), crops.boxes.tolist(), crops.flips.tolist(), out, strict=True)
        for index, box, flip, canvas in drawn:
            record = memoryview(self._records[index % len(self._records)])
            crop = tiles.crop(record, *self._size, box, self._scratch)
            resize(crop, canvas, flip, self._harmless, crops.smooth)


def _clouds(size: tuple[int, int], seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    grain = np.random.default_rng(seed).integers(256, size=size[::-1], dtype=np.uint8)
    smooth = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    return Image.blend(smooth, Image.fromarray(grain).convert("RGB"), _GRAIN)
