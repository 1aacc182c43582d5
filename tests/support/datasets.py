"""Small datasets, and the reference material that users do not have."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SHARED = Path(__file__).parents[3] / "shared"

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}

TINY_SCHEDULE = """
trainer: {arch: resnet18, init_bn0: true, no_bn_wd: true, print_freq: 1}
phases:
  - {ep: 0, sz: 16, bs: 6}
  - {ep: [0, 2], lr: [0.01, 0.05]}
  - {ep: 1, sz: 24, bs: 9, rect_val: true}
"""
# Its checkpoints are 3 MB. A ResNet-18's are 90 MB, and moving those is most of a small run.
SMALL_ARCH = "shufflenet_v2_x0_5"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs the reference file {name}")
    return SHARED / name


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read_files(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def picture(colour, seed, size=None):
    chance = np.random.default_rng(seed)
    width, height = size or chance.integers(30, 60, 2)
    noisy = np.array(colour) + chance.integers(-30, 30, (height, width, 3))
    return Image.fromarray(noisy.astype(np.uint8))


def make_dataset(root, train=36, val=7, val_name="val"):
    for split, count in (("train", train), (val_name, val)):
        for index in range(count):
            name, colour = list(COLOURS.items())[index % 3]
            (root / split / name).mkdir(parents=True, exist_ok=True)
            picture(colour, index + 1000 * (split != "train")).save(
                root / split / name / f"{index:03}.jpg", quality=95
            )
    return root
