"""Does anything grow that should not? A full-size index, ten times the images, 100 MB of logs.

python -m benchmarks.scale
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import imagenet18
from imagenet18.formats.pack import Manifest
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, resolve
from imagenet18.recipe.settings import TrainConfig
from tests.support.datasets import TINY_SCHEDULE, make_dataset, picture
from training.data.batches import train_specs
from training.data.datasets import open_for_training
from training.data.loader import load


def linked_dataset(root, images):
    make_dataset(root, train=3)
    for folder in (root / "train").iterdir():
        picture((99, 99, 99), 0, (200, 160)).save(first := next(folder.iterdir()))
        for number in range(images // 3):
            os.link(first, folder / f"copy-{number}.jpg")
    return root


def prepare(source, destination):
    """Seconds, and the peak memory of the largest process in MB."""
    argv = [sys.executable, "-m", "imagenet18", "data", "prepare", source, destination]
    began = time.monotonic()
    process = subprocess.Popen([*argv, "--shard-images", "2000"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 1024


def packing(scratch):
    small, large = (
        prepare(linked_dataset(scratch / f"d{n}", n), scratch / f"p{n}") for n in (3000, 30_000)
    )
    print(
        f"prepare, 1 x and 10 x: {small[0]:.1f} and {large[0]:.1f} s, {large[0] / small[0]:.1f} x"
    )
    print(f"  peak memory: {small[1]:.0f} and {large[1]:.0f} MB")


def loading(pack):
    """The index is stretched to ImageNet's length, over the same shards."""
    manifest = Manifest.decode((pack / "manifest.json").read_bytes(), pack)
    files = dict(manifest.files)
    for index in pack.glob("train-*.index"):
        rows = np.resize(np.load(index), IMAGENET_TRAIN_IMAGES)
        with index.open("wb") as file:
            np.save(file, rows)
        files[index.name] = {"bytes": index.stat().st_size}
    (pack / "manifest.json").write_bytes(replace(manifest, files=files).encode())

    began, epochs = time.monotonic(), resolve(load_schedule("16"), 128)
    parts, size = open_for_training(str(pack), epochs).parts, 64 * 128 * 128 * 3
    epoch, starts = replace(epochs[0], world=8), range(0, IMAGENET_TRAIN_IMAGES, 8 * 64)
    orders = train_specs(epoch, IMAGENET_TRAIN_IMAGES, starts, 0, TrainConfig())
    private = []
    for number, _ in enumerate(load(parts, orders, 1, size, size)):
        if number == 0:
            print(f"first batch from 1.28 million entries: {time.monotonic() - began:.2f} s")
        if number in (20, len(starts) // 2, len(starts) - 1):
            status = Path(f"/proc/{multiprocessing.active_children()[0].pid}/status").read_text()
            private.append(int(status.partition("RssAnon:")[2].split()[0]) / 1024)
    print(
        "  a worker's anonymous MB at the start, middle and end of one rank's epoch:",
        np.round(private, 1),
    )


def long_logs(scratch):
    (scratch / "s.yaml").write_text(TINY_SCHEDULE)
    home, data = scratch / "state", make_dataset(scratch / "data")
    imagenet18(
        home,
        "launch",
        "--provider",
        "local",
        "--data",
        data,
        "--schedule",
        scratch / "s.yaml",
        "--epochs",
        9000,
        "--detach",
    )
    results = home / "runs/imagenet-1/nodes/0/results"
    while not (results / "last.pt").exists():
        time.sleep(0.2)
    step = next(line for line in (results / "events.jsonl").open() if '"kind": "step"' in line)
    for name in ("events.jsonl", "node-0.log"):
        with (results / name).open("a") as file:
            file.write(step * (100_000_000 // len(step)))
    for state in ("live", "stopped"):
        for command in ("status", "tail"):
            argv, began = [sys.executable, "-m", "imagenet18", command], time.monotonic()
            env = os.environ | {"IMAGENET18_HOME": str(home)}
            with subprocess.Popen(
                argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                process.stdout.readline()
                print(f"{command}, {state}, 100 MB of logs: {time.monotonic() - began:.2f} s")
                process.terminate()
        imagenet18(home, "stop")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        packing(Path(folder))
        loading(Path(folder, "p3000"))
        long_logs(Path(folder))
