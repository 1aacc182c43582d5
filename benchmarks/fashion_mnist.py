"""Does it learn? ResNet-18 on Zalando Research's Fashion-MNIST, through `launch`, on two nodes.

apt-get install dataset-fashion-mnist
python -m benchmarks.fashion_mnist [TRAINER FLAGS]
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import imagenet18

SOURCE = Path("/usr/share/datasets/fashion-mnist")
TRAIN_IMAGES = 20_000
REQUIRED_TOP1 = 85
SCHEDULE = """
machines: 2
gpus_per_machine: 1
trainer: {arch: resnet18, init_bn0: true, no_bn_wd: true, no_crop: true, no_flip: true}
phases:
  - {ep: 0, sz: 24, bs: 64}
  - {ep: [0, 1], lr: [0.02, 0.1]}
  - {ep: 1, sz: 32, bs: 64}
  - {ep: [1, 2], lr: [0.1, 0.0]}
"""


def write_folders(root: Path, train_images: int = TRAIN_IMAGES) -> Path:
    for split, prefix, count in (("train", "train", train_images), ("val", "t10k", 10_000)):
        pixels = _read(f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
        labels = _read(f"{prefix}-labels-idx1-ubyte.gz", header=8)
        for index in range(count):
            folder = root / split / str(labels[index])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[index]).save(folder / f"{index:05}.png")
    return root


def train(scratch: Path, data: Path, *trainer_flags: str) -> dict:
    (scratch / "schedule.yaml").write_text(SCHEDULE)
    fleet = ["--provider", "local", "--machines", 2, "--gpus-per-machine", 1]
    recipe = ["--data", data, "--schedule", scratch / "schedule.yaml"]
    return imagenet18(scratch / "state", "launch", *fleet, *recipe, "--", *trainer_flags)


def _read(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        status = train(Path(scratch), write_folders(Path(scratch, "data")), *sys.argv[1:])
    print("top-1 {top1:.2f}% of {val_images:,} images, in {seconds:.0f} s".format_map(status))
    sys.exit(status["top1"] < REQUIRED_TOP1)
