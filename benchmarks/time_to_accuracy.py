"""Time to a plain loop's final top-1 on Imagenette: that loop, then `launch --schedule quick`.

    python -m benchmarks.time_to_accuracy IMAGENETTE [--precision bf16] [--epochs N] [--size PX]

Both train ResNet-18 from class folders in one precision, and each is timed as a whole process.
It fails unless ours reaches the plain loop's top-1 in at most a third of the time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ROOT, imagenet18

LARGEST_SHARE = 1 / 3


def plain(data, precision):
    argv = [sys.executable, "-m", "benchmarks.plain_loop", data, precision]
    return float(subprocess.check_output(argv, cwd=ROOT))


def ours(data, precision, epochs, size):
    launch = ["launch", "--provider", "local", "--gpus-per-machine", 1, "--data", data]
    flags = ["--arch", "resnet18", "--precision", precision, "--size", size]
    with tempfile.TemporaryDirectory() as home:
        recipe = ["--schedule", "quick", "--epochs", epochs]
        return imagenet18(Path(home), *launch, *recipe, "--", *flags)["top1"]


def timed(train, *arguments):
    began = time.monotonic()
    top1 = train(*arguments)
    seconds = time.monotonic() - began
    print(f"{train.__name__}: top-1 {top1:.2f}% in {seconds:.0f} s", flush=True)
    return top1, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="bf16")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=64)
    given = parser.parse_args()
    target, their_seconds = timed(plain, given.data, given.precision)
    top1, seconds = timed(ours, given.data, given.precision, given.epochs, given.size)
    verdict = "reached" if top1 >= target else "MISSED"
    print(f"ours {verdict} the plain loop's top-1, in {seconds / their_seconds:.3f} of its time")
    sys.exit(top1 < target or seconds > LARGEST_SHARE * their_seconds)
