"""A contact sheet: labelled crops, made as the loader makes them, for a person to look over."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from imagenet18.formats.files import replacing
from training.data import crops
from training.data.datasets import open_parts
from training.data.source import Images, Integers, Pixels, Split

_CELL, _CAPTION = 128, 16  # pixels
_COLUMNS, _ROWS = 8, 3  # of each split
_CELLS = _COLUMNS * _ROWS
_HALVES: dict[Split, str] = {"train": "train", "validation": "val"}


def draw_sheet(path: str, output: Path) -> None:
    dataset = open_parts(path, {(split, "") for split in _HALVES})
    sheet = Image.new("RGB", (_COLUMNS * _CELL, 2 * _ROWS * (_CELL + _CAPTION)), "white")
    pen = ImageDraw.Draw(sheet)
    for half, (split, short_name) in enumerate(_HALVES.items()):
        images = dataset.parts[split, ""]
        indices = np.unique(np.linspace(0, len(images.labels) - 1, _CELLS).astype(np.int64))
        labelled = zip(images.labels[indices].tolist(), _crops(images, indices, split), strict=True)
        for cell, (label, crop) in enumerate(labelled, half * _CELLS):
            x, y = cell % _COLUMNS * _CELL, cell // _COLUMNS * (_CELL + _CAPTION)
            sheet.paste(Image.fromarray(crop), (x, y))
            caption = f"{short_name} {label}: {dataset.classes[label]}"
            pen.text((x + 2, y + _CELL + 2), caption[:24], fill="black")
    with replacing(output) as tmp:
        sheet.save(tmp, "JPEG" if output.suffix.lower() in (".jpg", ".jpeg") else "PNG")


def _crops(images: Images, indices: Integers, split: Split) -> Pixels:
    sizes = images.sizes(indices)
    if split == "train":
        chosen = crops.training_crops(sizes, crops.draws(0, 0, indices), 0.25, flip=True)
    else:
        chosen = crops.centre_crops(sizes, int(_CELL * crops.VALIDATION_MARGIN), _CELL, _CELL)
    pixels = np.empty((len(indices), _CELL, _CELL, 3), np.uint8)
    images.render(indices, chosen, pixels)
    return pixels
