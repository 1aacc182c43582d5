"""Crosses ResNet-50 and resnet50h with SGD and Muon, on a dataset of 64 px images.

    python -m benchmarks.cross DATA

Each pair gets the best of three learning rates on held-out training images. It then trains with
three seeds, and for two and four times as long with one. DATA holds train/CLASS/IMAGE and
val/CLASS/IMAGE. This command is for a CPU, and takes about 200 core-minutes at half of the widths
and 32 px. `scripts/gpu-check` runs the same at full width.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.common import ROOT, imagenet18, packing, table

TRAINER = {"no_bn_wd": True, "label_smoothing": 0.1, "val_every": 0, "fill_last_batch": True}
FLAGS = {"sgd": ["--nesterov", "--wd", "5e-4"], "muon": ["--optimizer", "muon", "--wd", "0.1"]}
RATES = {"sgd": (0.2, 0.4, 0.8), "muon": (0.004, 0.008, 0.016)}
PAIRS = list(product(("resnet50", "resnet50h"), RATES))
RUNS = [(1, 0), (1, 1), (1, 2), (2, 0), (4, 0)]  # a multiple of the epochs, and the seed
HELD_OUT = 0.15


@dataclass(frozen=True)
class Scale:
    arch: str  # with {} for the network's name
    epochs: int
    sizes: dict[int, int]  # by first epoch
    trainer: dict[str, object]

    def schedule(self):
        data = [{"ep": ep, "sz": px, "bs": 256, "min_scale": 0.5} for ep, px in self.sizes.items()]
        rates = [{"ep": [0, 1], "lr": [0, 1]}, {"ep": [1, self.epochs], "lr": [1, 0]}]
        return {"trainer": TRAINER | self.trainer, "phases": data + rates}


GPU = Scale("{}", 6, {0: 48, 4: 64}, {"init_bn0": True, "cuda_graphs": True, "workers": 2})
CPU = Scale("benchmarks.narrow:{}", 4, {0: 32}, {"precision": "auto", "workers": 1})


def run(train, held_out, data, scale, at_once):
    """Yields a table's lines. `train(data, each model's flags, flags)` returns their scores."""

    def top5(data, contenders, multiple=1, seed=0):
        own = [
            ["--arch", scale.arch.format(arch), *FLAGS[optimizer], "--lr", str(lr)]
            for (arch, optimizer), lr in contenders
        ]
        common = ["--phases", json.dumps(scale.schedule()), "--seed", seed]
        common += ["--epochs", multiple * scale.epochs]
        return [scores["top5"] for scores in train(data, own, common)]

    def search(pair):
        rates = RATES[pair[1]]
        return dict(zip(rates, top5(held_out, [(pair, lr) for lr in rates]), strict=True))

    with ThreadPoolExecutor(at_once) as pool:
        searches = list(pool.map(search, PAIRS))
        rates = [max(found, key=found.get) for found in searches]
        cells = [", ".join(f"{lr}: {top5:.1f}" for lr, top5 in s.items()) for s in searches]
        headings = ["", *(f"{arch}, {optimizer}" for arch, optimizer in PAIRS)]
        yield from ["", *table(headings, [["Held out, by learning rate", *cells]])]
        best = list(zip(PAIRS, rates, strict=True))
        # The longest starts first, so that it does not run alone at the end.
        started = {each: pool.submit(top5, data, best, *each) for each in reversed(RUNS)}
        for multiple, seed in RUNS:
            scores = " | ".join(f"{score:.1f}" for score in started[multiple, seed].result())
            yield f"| {multiple * scale.epochs} epochs, seed {seed} | {scores} |"
    yield ""


def train_on_one_core(data, own_flags, flags):
    command = [sys.executable, "-m", "benchmarks.side_by_side", data, json.dumps(own_flags), *flags]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(list(map(str, command)), cwd=ROOT, env=env, text=True)
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    source = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        held_out, pack = folder / "held-out", folder / "pack"
        imagenet18(folder, *packing(source, held_out, HELD_OUT))
        imagenet18(folder, *packing(source, pack))
        for line in run(train_on_one_core, held_out, pack, CPU, os.cpu_count()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
