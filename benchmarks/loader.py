"""Our loader beside torchvision's ImageFolder, FFCV and DALI: the same photographs, in one run.

    apt-get install libopencv-dev libturbojpeg0-dev pkg-config
    pip install ffcv==1.0.2 numba nvidia-dali-cuda130==2.4.0
    python -m benchmarks.loader FOLDER_OF_PHOTOGRAPHS

Each does a random resized crop and a flip into uint8 batches, from JPEGs of quality 90 or from
decoded pixels. A peer is first timed in several settings, and then competes in its fastest.
FFCV and DALI are no dependencies of the project.
"""

import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.loader_peers import dali_settings, ffcv_settings, torchvision_settings
from imagenet18.formats.pack import resolution_of
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import phase_starts, resolve
from training.data import crops, pictures
from training.data.datasets import open_for_training
from training.tools.check import images_per_cpu_second, keep_decoded
from training.tools.prepare import prepare

IMAGES, BATCH, ROUNDS, SECONDS = 1000, 125, 5, 0.5


def write_folders(photos, root, side):
    """Losslessly for the packers, and as JPEGs for torchvision."""
    for number, photo in enumerate(photos):
        image = Image.open(photo).convert("RGB")
        if side != "full" and min(image.size) > int(side):
            size = [length * int(side) // min(image.size) for length in image.size]
            image = image.resize(size, Image.Resampling.BILINEAR)
        for kind, suffix in (("exact", "bmp"), ("jpeg", "jpg")):
            (folder := root / kind / "train" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            image.save(first := folder / f"{number}.{suffix}", quality=90)
            for copy in range(1, max(1, IMAGES // len(photos))):
                os.link(first, folder / f"{number}-{copy}.{suffix}")


def peer_speed(batches):
    images, began, cpu = 0, time.monotonic(), time.process_time()
    while time.monotonic() - began < SECONDS:
        images += sum(map(len, batches()))
    return images / (time.process_time() - cpu)


def at_its_best(peer, settings):
    """Times each setting, and returns a measurement of the fastest."""
    speeds = {}
    for name, batches in settings.items():
        sum(map(len, batches()))  # compiles, and fills the page cache
        speeds[name] = statistics.median(peer_speed(batches) for _ in range(3))
        print(f"  {peer} with {name}: {speeds[name]:,.0f}", flush=True)
    return partial(peer_speed, settings[max(speeds, key=speeds.get)])


def quality(images, phase):
    """PSNR against Pillow's bilinear resize of the same crop of the same stored image."""
    indices = np.arange(0, len(images.labels), 2)
    drawn = crops.draws(0, 0, indices)
    chosen = crops.training_crops(images.sizes(indices), drawn, phase.min_scale, True)
    ours, pillows = np.empty((2, len(indices), phase.size, phase.size, 3), np.uint8)
    images.render(indices, chosen, ours)
    pictures.paint(map(images.picture, indices), chosen, pillows)
    errors = [np.square(a - b.astype(float)).mean() for a, b in zip(ours, pillows, strict=True)]
    return 10 * np.log10(255**2 / np.clip(errors, 1e-9, None))


def compare(photos, root, epoch):
    phase, side = epoch.data, resolution_of(epoch.data.trndir)
    write_folders(photos, root, side)
    prepare(str(root / "exact"), str(root / "pack"), [side], val_fraction=0.001)
    plain, cached = (open_for_training(str(root / "pack"), (epoch,)) for _ in range(2))
    keep_decoded(cached.parts["train", phase.trndir])
    epoch = replace(epoch, world=1, batch=BATCH, passes=1)
    peers = {
        "torchvision": torchvision_settings(root, phase),
        "DALI": dali_settings(root, phase),
        "FFCV JPEG": ffcv_settings(root, phase, "jpg"),
        "FFCV raw": ffcv_settings(root, phase, "raw"),
    }
    contenders = {peer: at_its_best(peer, settings) for peer, settings in peers.items()} | {
        "ours JPEG": partial(images_per_cpu_second, plain, epoch, 1, 2 * SECONDS),
        "ours decoded": partial(images_per_cpu_second, cached, epoch, 1, 2 * SECONDS),
    }
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    speed = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    psnr = quality(plain.parts["train", phase.trndir], phase)
    print(f"{phase.size} px from {side}: " + ", ".join(f"{n} {s:,.0f}" for n, s in speed.items()))
    print(
        f"  JPEG: {speed['ours JPEG'] / speed['FFCV JPEG']:.2f} x FFCV, "
        f"{speed['ours JPEG'] / speed['DALI']:.2f} x DALI, "
        f"{speed['ours JPEG'] / speed['torchvision']:.2f} x torchvision. "
        f"Decoded: {speed['ours decoded'] / speed['FFCV raw']:.2f} x FFCV raw. "
        f"PSNR: median {np.median(psnr):.1f} dB, least {psnr.min():.1f}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    found = [
        p for p in sorted(Path(sys.argv[1]).rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg")
    ]
    for first_epoch in phase_starts(resolve(load_schedule("1"), 8)):
        with tempfile.TemporaryDirectory() as scratch:
            compare(found[:IMAGES], Path(scratch), first_epoch)
