"""`launch -- --pretrained` with no schedule, on Imagenette or on Fashion-MNIST.

python -m benchmarks.finetune imagenette IMAGENETTE [TRAINER FLAGS]
apt-get install dataset-fashion-mnist
python -m benchmarks.finetune fashion [TRAINER FLAGS]
"""

import csv
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import imagenet18
from benchmarks.fashion_mnist import write_folders

MODEL = "timm/resnet18.a1_in1k"
PER_CLASS, REQUIRED_TOP1, ALLOWED_SECONDS = 50, 93, 480
FASHION_IMAGES, ALLOWED_GAP = 2000, 1
PLAIN_LR = 0.003  # the better of 0.001 and 0.003, at 64 px


def fine_tune(scratch, label, data_options, flags):
    began = time.monotonic()
    launch = ["launch", "--provider", "local", *data_options, "--", "--pretrained", MODEL, *flags]
    status = imagenet18(scratch / "state", *launch)
    seconds = time.monotonic() - began
    scores = "top-1 {top1:.2f}% of {val_images:,} images".format_map(status)
    print(f"{label}: {scores}, in {seconds:.0f} s", flush=True)
    return status, seconds


def imagenette(scratch, source, *flags):
    """Trains on each class's first images: from class folders, then from a flat folder."""
    rows = [("file", "label", "split")]
    (scratch / "flat").mkdir()
    for split, count in (("train", PER_CLASS), ("val", None)):
        for folder in sorted(Path(source, split).iterdir()):
            (copy := scratch / "folders" / split / folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[:count]:
                shutil.copy(image, copy)
                shutil.copy(image, scratch / "flat")
                rows.append((image.name, folder.name, split))
    with (scratch / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    tabled = ["--data", scratch / "flat", "--labels", scratch / "table.csv"]
    results = [
        fine_tune(scratch, "class folders", ["--data", scratch / "folders"], flags),
        fine_tune(scratch, "a flat folder and a CSV", tabled, flags),
    ]
    return all(s["top1"] >= REQUIRED_TOP1 and seconds < ALLOWED_SECONDS for s, seconds in results)


def fashion(scratch, *flags):
    data = write_folders(scratch / "data", FASHION_IMAGES)
    status, _ = fine_tune(scratch, "ours", ["--data", data], flags)
    size = flags[flags.index("--size") + 1] if "--size" in flags else 224
    arguments = map(str, [data, MODEL.removeprefix("timm/"), status["epochs"], size, PLAIN_LR])
    began = time.monotonic()
    plain = float(
        subprocess.check_output([sys.executable, "-m", "benchmarks.plain_finetune", *arguments])
    )
    print(f"a plain loop at {size} px: top-1 {plain:.2f}%, in {time.monotonic() - began:.0f} s")
    return status["top1"] >= plain - ALLOWED_GAP


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        benchmark = {"imagenette": imagenette, "fashion": fashion}[sys.argv[1]]
        sys.exit(not benchmark(Path(folder), *sys.argv[2:]))
