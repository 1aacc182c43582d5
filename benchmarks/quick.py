"""`quick` as shipped on Imagenette, through `launch`, with three seeds.

python -m benchmarks.quick IMAGENETTE [TRAINER FLAGS]
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.common import imagenet18

SEEDS = (0, 1, 2)
REQUIRED_TOP1 = 87.5


def train(data, seed, flags):
    launch = ["launch", "--provider", "local", "--data", data, "--schedule", "quick"]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        top1 = imagenet18(Path(home), *launch, "--", "--seed", seed, *flags)["top1"]
    print(f"seed {seed}: top-1 {top1:.2f}% in {time.monotonic() - began:.0f} s", flush=True)
    return top1


if __name__ == "__main__":
    average = mean(train(sys.argv[1], seed, sys.argv[2:]) for seed in SEEDS)
    print(f"mean: {average:.2f}%")
    sys.exit(average < REQUIRED_TOP1)
