"""Time to a plain loop's final top-1 on Imagenette: that loop, then `launch --schedule quick`.

    python -m benchmarks.time_to_accuracy IMAGENETTE [--precision P] [--epochs N] [--size PX]

Both train ResNet-18 from class folders in one precision, by default this machine's fastest. Each
is timed as a whole process.
It fails unless ours reaches the plain loop's top-1 in at most a third of the time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import ROOT, imagenet18

LARGEST_SHARE = 1 / 3
# Our trainer makes glibc reuse freed memory, which saves a fifth of a step. So may the plain loop.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def plain(data, precision):
    argv = [sys.executable, "-m", "benchmarks.plain_loop", data, precision]
    return float(subprocess.check_output(argv, cwd=ROOT, env=os.environ | REUSE_MEMORY))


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
    on_cpu = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    fastest = "fp16" if torch.cuda.is_available() else on_cpu
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default=fastest)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=64)
    given = parser.parse_args()
    target, their_seconds = timed(plain, given.data, given.precision)
    top1, seconds = timed(ours, given.data, given.precision, given.epochs, given.size)
    verdict = "reached" if top1 >= target else "MISSED"
    print(f"ours {verdict} the plain loop's top-1, in {seconds / their_seconds:.3f} of its time")
    sys.exit(top1 < target or seconds > LARGEST_SHARE * their_seconds)
