"""SGD, LARS, Muon, K-FAC and Adasum on Imagenette, at a small batch and at 16 times that.

    python -m benchmarks.large_batch IMAGENETTE [--out FILE] [--methods NAME...] [--batches N...]

Every run is the real trainer, as four machines of one process each, over gloo on loopback. Each
method and batch gets the same search: three peak learning rates a factor of 3 apart, and further
ones in that row until the best is not at an end. The best is repeated with two more seeds.
Finished runs are kept in --out, and are not repeated.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from benchmarks.common import imagenet18, table
from imagenet18.errors import Error
from imagenet18.formats.event_types import read_events
from imagenet18.formats.states import HeartbeatWriter
from training.args import parse_args
from training.build import train

MACHINES = 4
BATCHES = (64, 1024)
EPOCHS, SIZE = 10, 32
SEEDS = (0, 1, 2)
MOST_RATES = 6
DIVERGED = 3  # a rank's exit status
# Each method's flags, and the middle of its first three learning rates at each batch.
METHODS = {
    "SGD": ("--optimizer sgd --wd 5e-4", (0.1, 0.9)),
    "LARS": ("--optimizer lars --wd 5e-4", (3, 9)),
    "Muon": ("--optimizer muon --wd 0.1", (0.01, 0.03)),
    "K-FAC": ("--optimizer kfac --wd 5e-4", (0.03, 0.09)),
    "Adasum": ("--optimizer sgd --wd 5e-4 --reduce adasum", (0.03, 0.3)),
}
FORK = multiprocessing.get_context("fork")  # importing torch would take as long as a run


def small_resnet(classes):
    """ResNet-8: a strided stem and three blocks, with 78,000 parameters."""

    def block(inputs, outputs):
        shortcut = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        )
        return BasicBlock(inputs, outputs, 2, shortcut)

    stem = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    body = BasicBlock(16, 16), block(16, 32), block(32, 64)
    return nn.Sequential(
        *stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)
    )


def one_rank(rank, machines, argv):
    place = {
        "RANK": rank,
        "WORLD_SIZE": machines,
        "LOCAL_WORLD_SIZE": 1,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    os.environ |= {name: str(value) for name, value in place.items()}
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    torch.set_num_threads(1)
    try:
        train(parse_args(argv, machines), lambda: False, HeartbeatWriter())
    except Error as error:
        if "diverged" not in error.problem:
            raise
        os._exit(DIVERGED)
    os._exit(0)


def run_trainer(argv, machines=MACHINES):
    """Returns the last event of each kind, or None if training diverged."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [*map(str, argv), "--device", "cpu", "--workers", "0"]
        argv += ["--dist-url", f"file://{folder}/meet"]
        ranks = [FORK.Process(target=one_rank, args=(n, machines, argv)) for n in range(machines)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    statuses = {rank.exitcode for rank in ranks}
    if DIVERGED in statuses:
        return None
    assert statuses == {0}, argv
    return {event["kind"]: event for event in read_events(Path(argv[argv.index("--logdir") + 1]))}


def measure(pack, method, batch, lr, seed):
    phases = [
        {"ep": 0, "sz": SIZE, "bs": batch // MACHINES, "min_scale": 0.5},
        {"ep": [0, 2], "lr": [lr / 10, lr]},
        {"ep": [2, EPOCHS], "lr": [lr, 0]},
    ]
    common = [pack, "--phases", json.dumps(phases), "--arch", "benchmarks.large_batch:small_resnet"]
    flags = [*METHODS[method][0].split(), "--no-bn-wd", "--val-every", EPOCHS, "--seed", seed]
    with tempfile.TemporaryDirectory() as logdir:
        if not (events := run_trainer([*common, *flags, "--cache", "off", "--logdir", logdir])):
            return {"top1": 0}
        found = {key: events["epoch"][key] for key in ("top1", "loss", "train_loss")}
        found["seconds"] = events["end"]["elapsed"]
        scoring = ["--evaluate", "--resume", f"{logdir}/final.pt", "--logdir", logdir]
        scoring += ["--sharpness", "--sharpness-tolerance", 0.005]
        return found | run_trainer([*common, *scoring], machines=2)["sharpness"]


class Runs:
    def __init__(self, pack, out):
        self.pack, self.out = pack, out
        self.done = json.loads(out.read_text()) if out and out.exists() else {}

    def get(self, method, batch, lr, seed):
        if (key := f"{method}, batch {batch}, lr {lr:.3g}, seed {seed}") not in self.done:
            self.done[key] = found = measure(self.pack, method, batch, lr, seed)
            print(f"{key}: top-1 {found['top1']:.1f}%", file=sys.stderr, flush=True)
            if self.out:
                self.out.write_text(json.dumps(self.done, indent=1))
        return self.done[key]

    def search(self, method, batch):
        """Returns the best learning rate for the first seed, and all that were tried."""
        middle = METHODS[method][1][BATCHES.index(batch)]
        tried = [middle / 3, middle, middle * 3]
        while True:
            best = max(tried, key=lambda lr: self.get(method, batch, lr, SEEDS[0])["top1"])
            if tried[0] < best < tried[-1] or len(tried) == MOST_RATES:
                return best, tried
            tried = sorted([*tried, best / 3 if best == tried[0] else best * 3])

    def row(self, method, batch):
        lr, tried = self.search(method, batch)
        runs = [self.get(method, batch, lr, seed) for seed in SEEDS]
        name = [method, f"{batch:,}", f"{lr:.2g} (of {len(tried)})"]
        if diverged := sum("seconds" not in run for run in runs):
            return [*name, f"{diverged} of {len(runs)} seeds diverged", *[""] * 4]

        def spread(key, form, centre=mean):
            values = [run[key] for run in runs]
            return f"{centre(values):{form}} ({min(values):{form}} to {max(values):{form}})"

        losses = [f"{mean(run[key] for run in runs):.2f}" for key in ("train_loss", "loss")]
        seconds = f"{median(run['seconds'] for run in runs):.0f}"
        capped = "" if all(run["sharpness_converged"] for run in runs) else ", a lower bound"
        return [
            *name,
            spread("top1", ".1f"),
            *losses,
            seconds,
            spread("sharpness", ",.0f", median) + capped,
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--out", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        pack = Path(scratch, "pack")
        imagenet18(Path(scratch), "data", "prepare", given.data, pack, "--max-side", 2 * SIZE)
        runs = Runs(pack, given.out)
        rows = [runs.row(method, batch) for batch in given.batches for method in given.methods]
    headings = ["Method", "Batch", "Peak learning rate", "Top-1, %", "Training loss"]
    print("\n".join(table([*headings, "Validation loss", "Seconds", "Sharpness"], rows)))
