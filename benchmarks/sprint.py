"""`fast` against `sprint` through `launch`, both scaled down to a dataset of 64 px images.

    python -m benchmarks.sprint DATA             the time that each takes to `fast`'s top-5
    python -m benchmarks.sprint DATA rates       three learning rates, on held-out training images
    python -m benchmarks.sprint DATA equal       both at equal epochs, and at four times as many
    python -m benchmarks.sprint DATA miss        an extended `sprint`, beside one planned so long

DATA holds train/CLASS/IMAGE and val/CLASS/IMAGE. The last line printed is JSON. Both networks have
half of their widths, and one process trains with one GPU's batch. The first form takes under 40
minutes on two cores. The others take about an hour each.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import ROOT, imagenet18, packing
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.epochs import extended_length

SIZES = {96: 24, 128: 32, 224: 48, 288: 64}
RATES = {"fast": (0.3, 0.6, 1.2), "sprint": (0.008, 0.016, 0.032)}
BEST_RATES = {"fast": 0.6, "sprint": 0.008}  # as `rates` found them
HELD_OUT = 0.1
SEEDS = (0, 1, 2)
SPRINT_EPOCHS = 8  # about as many as reach `fast`'s top-5
EQUAL_EPOCHS = 4
BUDGET_SECONDS = 38 * 60


def scaled_down(name):
    """Returns a built-in schedule as plain data, for 64 px images and a network of half width."""
    schedule = load_schedule(name)
    trainer = schedule.trainer | {"arch": f"narrow:{schedule.trainer['arch']}", "precision": "auto"}
    del trainer["init_bn0"]  # `narrow` does it
    phases = [
        {key: SIZES[value] if key == "sz" else value for key, value in phase.items()}
        for phase in schedule.written["phases"]
    ]
    for phase in phases:
        phase.pop("trndir", None)
    return {"machines": 1, "gpus_per_machine": 1, "trainer": trainer, "phases": phases}


class Launcher:
    def __init__(self, folder, data, held_out):
        self.folder = folder
        (folder / "code").mkdir()
        shutil.copy(ROOT / "benchmarks/narrow.py", folder / "code")
        for name in RATES:
            (folder / f"{name}.json").write_text(json.dumps(scaled_down(name)))
        imagenet18(folder, *packing(data, folder / "pack", held_out))

    def train(self, name, epochs=None, lr=None, seed=0, flags=()):
        """Returns the last top-5, and the seconds from the command to its exit."""
        epochs, lr = epochs or load_schedule(name).epochs, lr or BEST_RATES[name]
        launch = ["launch", "--provider", "local", "--gpus-per-machine", 1]
        launch += ["--data", self.folder / "pack", "--code", self.folder / "code"]
        launch += ["--schedule", self.folder / f"{name}.json", "--epochs", epochs, "--lr", lr]
        with tempfile.TemporaryDirectory() as home:
            began = time.monotonic()
            status = imagenet18(Path(home), *launch, "--", "--seed", seed, *flags)
            seconds = round(time.monotonic() - began, 1)
        found = {"top5": status["top5"], "seconds": seconds, "epochs": status["epochs"]}
        print(f"{name}, learning rate {lr:g}, seed {seed}: {found}", flush=True)
        return found


def race(launcher, _pool, deadline):
    """Finds the fewest epochs in which `sprint` reaches `fast`'s top-5, as far as time allows."""
    fast = launcher.train("fast")
    tried = {}
    epochs = SPRINT_EPOCHS
    while epochs and epochs not in tried:
        last = tried[epochs] = launcher.train("sprint", epochs)
        epochs += -1 if last["top5"] >= fast["top5"] else 1
        if time.monotonic() + last["seconds"] * epochs / last["epochs"] > deadline:
            break
    reaching = [epochs for epochs, run in tried.items() if run["top5"] >= fast["top5"]]
    sprint = tried[min(reaching, default=max(tried))]
    ratio = round(sprint["seconds"] / fast["seconds"], 3)
    return {"fast": fast, "sprint": sprint, "reached": bool(reaching), "ratio": ratio}


def rates(launcher, pool, _deadline):
    epochs = {"fast": None, "sprint": SPRINT_EPOCHS}
    runs = {
        f"{name} at {lr:g}": pool.submit(launcher.train, name, epochs[name], lr)
        for name in RATES
        for lr in RATES[name]
    }
    return top5_of(runs)


def equal(launcher, pool, _deadline):
    runs = {
        f"{name}, {length} epochs, seed {seed}": pool.submit(
            launcher.train, name, length, seed=seed
        )
        for length, seeds in ((4 * EQUAL_EPOCHS, SEEDS[:1]), (EQUAL_EPOCHS, SEEDS))
        for name in RATES
        for seed in seeds
    }
    return top5_of(runs)


def miss(launcher, pool, _deadline):
    kinds = {
        "missed": (SPRINT_EPOCHS, ["--target-top5", 100, "--extensions", 1]),
        "planned": (extended_length(SPRINT_EPOCHS, 1), []),
    }
    runs = {
        kind: pool.submit(launcher.train, "sprint", length, flags=flags)
        for kind, (length, flags) in kinds.items()
    }
    return top5_of(runs)


def top5_of(runs):
    return {name: run.result()["top5"] for name, run in runs.items()}


def main():
    deadline = time.monotonic() + BUDGET_SECONDS
    experiments = {each.__name__: each for each in (race, rates, equal, miss)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiment", nargs="?", choices=experiments, default="race")
    given = parser.parse_args()
    at_once = max(1, os.cpu_count() // 2)  # only the race is timed
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as pool:
        held_out = HELD_OUT if given.experiment == "rates" else 0
        launcher = Launcher(Path(folder), given.data.resolve(), held_out)
        found = experiments[given.experiment](launcher, pool, deadline)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
