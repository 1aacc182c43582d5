"""Crosses ResNet-50 and resnet50h with SGD and Muon, at full width, on images of 64 px.

Each pair gets the best of three learning rates on held-out training images. It then trains for six
epochs with three seeds, and for two and four times as long with one. `scripts/gpu-check` runs it.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from benchmarks.common import table

EPOCHS = 6
SCHEDULE = {
    "trainer": {"init_bn0": True, "no_bn_wd": True, "label_smoothing": 0.1, "val_every": 0}
    | {"cuda_graphs": True, "fill_last_batch": True, "workers": 2},
    "phases": [
        {"ep": 0, "sz": 48, "bs": 256, "min_scale": 0.5},
        {"ep": 4, "sz": 64, "bs": 256, "min_scale": 0.5},
        {"ep": [0, 1], "lr": [0, 1]},
        {"ep": [1, EPOCHS], "lr": [1, 0]},
    ],
}
FLAGS = {"sgd": ["--nesterov", "--wd", "5e-4"], "muon": ["--optimizer", "muon", "--wd", "0.1"]}
RATES = {"sgd": (0.1, 0.2, 0.4), "muon": (0.004, 0.008, 0.016)}
PAIRS = list(product(("resnet50", "resnet50h"), RATES))
RUNS = [(EPOCHS, 0), (EPOCHS, 1), (EPOCHS, 2), (2 * EPOCHS, 0), (4 * EPOCHS, 0)]  # with the seed


def run(train, held_out, data):
    """Yields a table's lines. `train(data, each model's flags, flags)` returns their scores."""

    def top5(data, contenders, epochs=EPOCHS, seed=0):
        own = [["--arch", arch, *FLAGS[name], "--lr", str(lr)] for (arch, name), lr in contenders]
        common = ["--phases", json.dumps(SCHEDULE), "--epochs", epochs, "--seed", seed]
        return [scores["top5"] for scores in train(data, own, common)]

    def best_rate(pair):
        rates = RATES[pair[1]]
        return max(zip(top5(held_out, [(pair, lr) for lr in rates]), rates, strict=True))[1]

    with ThreadPoolExecutor(len(RUNS)) as pool:
        rates = list(pool.map(best_rate, PAIRS))
        headings = ["", *(f"{arch}, {name}" for arch, name in PAIRS)]
        yield from ["", *table(headings, [["Learning rate", *rates]])]
        best = list(zip(PAIRS, rates, strict=True))
        results = pool.map(lambda each: top5(data, best, *each), RUNS)
        for (epochs, seed), scores in zip(RUNS, results, strict=True):
            yield f"| {epochs} epochs, seed {seed} | {' | '.join(f'{s:.1f}' for s in scores)} |"
    yield ""
