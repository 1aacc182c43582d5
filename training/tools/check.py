"""Inspects a dataset: verifies it, draws its crops, and measures the loader on it."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.files import replacing
from imagenet18.formats.pack import Manifest
from imagenet18.progress import progress
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import Epoch, phase_starts, resolve
from imagenet18.recipe.settings import TrainConfig
from imagenet18.store import is_url, open_store
from imagenet18.text import warn
from training.data import crops, loader, names
from training.data.batches import BatchSpec, train_specs
from training.data.classes import find_splits
from training.data.datasets import open_for_training, open_parts
from training.data.loader import load
from training.data.packed import PackedImages, read_manifest
from training.data.source import Dataset, Images, Integers, Pixels, Split
from training.data.trees import Disk
from training.packing import encoding
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.tools.prepare import class_names, damage_error, damaged_files, summary

_CELL, _CAPTION = 128, 16  # pixels
_COLUMNS, _ROWS = 8, 3  # of each split
_CELLS = _COLUMNS * _ROWS
_HALVES: dict[Split, str] = {"train": "train", "validation": "val"}
_MOST_IMAGES = 4096  # far more than a processor's cache holds, and few enough to keep decoded
_BATCH = 128


def check(
    path: str,
    sheet: str | None = None,
    profile: str | None = None,
    warned: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """With `warned`, the caller has shown the layout's warnings."""
    options = ReadOptions(**reading)
    if sheet and is_url(path):
        raise UsageError("a contact sheet needs data on this computer")
    in_the_data = sheet and Path(sheet).resolve().is_relative_to(Path(path).resolve())
    if sheet and Path(sheet).exists() and (in_the_data or not names.is_image(sheet)):
        raise UsageError(f"{sheet} exists, and is no earlier sheet", "give --sheet a new FILE.png")
    store = open_store(path, profile)
    manifest = (
        Manifest.decode(store.read(pack.FILE), path) if is_url(path) else read_manifest(Path(path))
    )
    if sheet and not (manifest or _has_a_train_folder(Path(path))):
        problem = "a contact sheet needs a pack, or a train folder"
        raise UsageError(problem, "run `data prepare` first")
    if manifest:
        if damaged := damaged_files(store, manifest):
            raise damage_error(damaged, path, pack.REPAIR)
        found = summary(manifest)
    else:
        found = _check_source(path, options, profile, warned)
    if not manifest and not is_url(path):
        for resized in sorted(Path(f"{Path(path).absolute()}-sz").glob("[0-9]*/")):
            _check_source(str(resized), options, profile, False)
    if sheet:
        draw_sheet(path, Path(sheet))
    return found


def _has_a_train_folder(root: Path) -> bool:
    return root.is_dir() and bool(find_splits(Disk(root), "").train)


def _check_source(
    path: str, options: ReadOptions, profile: str | None, warned: bool
) -> dict[str, Any]:
    layout = recognise(path, options, profile)
    if not warned:
        for warning in layout.warnings:
            warn(f"Warning: {warning}")
    damaged = []
    keys: dict[str, set[str]] = {split: set() for split in pack.SPLITS}
    counts = dict.fromkeys(pack.SPLITS, 0)
    with encoding.workers(layout.tree) as pool, progress("Decoding", layout.weight) as advance:
        for split in pack.SPLITS:
            decoded = encoding.encode_all(
                pool, layout.samples(split), split, encoding.PackOptions([])
            )
            for sample, _, damage in decoded:
                advance(sample.weight)
                if damage:
                    damaged.append(damage)
                else:
                    keys[split].add(sample.key)
                    counts[split] += 1
    if damaged and not options.skip_bad:
        raise damage_error(damaged, path, "replace them, or leave them out with --skip-bad")
    return {
        "classes": list(class_names(layout, keys, path).values()),
        "train_images": counts["train"],
        "val_images": counts["validation"],
        "skipped": [line.rpartition(": ")[0] for line in damaged],
    }


def draw_sheet(path: str, output: Path) -> None:
    """Draws labelled crops, made as the loader makes them, for a person to look over."""
    dataset = open_parts(path, {(split, "") for split in _HALVES})
    sheet = Image.new("RGB", (_COLUMNS * _CELL, 2 * _ROWS * (_CELL + _CAPTION)), "white")
    pen = ImageDraw.Draw(sheet)
    for half, (split, short_name) in enumerate(_HALVES.items()):
        images = dataset.parts[split, ""]
        indices = np.unique(np.linspace(0, len(images.labels) - 1, _CELLS).astype(np.int64))
        labelled = zip(images.labels[indices].tolist(), _crops(images, indices, split), strict=True)
        for cell, (label, crop) in enumerate(labelled, half * _CELLS):
            x, y = cell % _COLUMNS * _CELL, cell // _COLUMNS * (_CELL + _CAPTION)
            sheet.paste(Image.fromarray(crop), (x, y))
            caption = f"{short_name} {label}: {dataset.classes[label]}"
            pen.text((x + 2, y + _CELL + 2), caption[:24], fill="black")
    with replacing(output) as tmp:
        sheet.save(tmp, "JPEG" if output.suffix.lower() in (".jpg", ".jpeg") else "PNG")


def _crops(images: Images, indices: Integers, split: Split) -> Pixels:
    sizes = images.sizes(indices)
    if split == "train":
        chosen = crops.training_crops(sizes, crops.draws(0, 0, indices), 0.25, flip=True)
    else:
        chosen = crops.centre_crops(sizes, int(_CELL * crops.VALIDATION_MARGIN), _CELL, _CELL)
    pixels = np.empty((len(indices), _CELL, _CELL, 3), np.uint8)
    images.render(indices, chosen, pixels)
    return pixels


def bench_loader(data: str, schedule: str, workers: int, seconds: float) -> dict[str, Any]:
    """Measures the images that the loader delivers a CPU-second, its workers included."""
    loaded = load_schedule(schedule)
    epochs = resolve(loaded, loaded.tuned_world or 1)
    phases = []
    for epoch in phase_starts(epochs):
        if epoch.data.keep_dl:
            continue
        dataset = open_for_training(data, (epoch,))
        images = dataset.parts["train", epoch.data.trndir]
        epoch = replace(epoch, world=1, batch=_BATCH, passes=1)
        speeds = {"jpeg": images_per_cpu_second(dataset, epoch, workers, seconds)}
        if isinstance(images, PackedImages):
            keep_decoded(images)
            speeds["decoded"] = images_per_cpu_second(dataset, epoch, workers, seconds)
        phases += [
            {"size": epoch.data.size, "mode": mode, "images_per_cpu_second": speed}
            for mode, speed in speeds.items()
        ]
    return {"workers": workers, "phases": phases}


def keep_decoded(images: PackedImages) -> None:
    path = loader.reserve_shared(1)
    os.truncate(path, images.decoded_bytes)  # sparse: only what is touched takes room
    images.keep_decoded_in(path)
    path.unlink()


def images_per_cpu_second(dataset: Dataset, epoch: Epoch, workers: int, seconds: float) -> float:
    images = min(dataset.count("train"), _MOST_IMAGES)

    def deliver(passes: Iterator[int], seconds: float) -> int:
        def specs() -> Iterator[BatchSpec]:
            for number in passes:
                shuffled = replace(epoch, number=number)
                yield from train_specs(
                    shuffled, images, range(0, images, epoch.batch), 0, TrainConfig()
                )

        delivered = 0
        size = epoch.batch * epoch.data.size**2 * 3
        end = time.monotonic() + seconds
        with closing(load(dataset.parts, specs(), workers, size, size)) as batches:
            for _, _, labels in batches:
                delivered += len(labels)
                if time.monotonic() > end:
                    break
        return delivered

    deliver(iter([0]), float("inf"))  # fills the page cache, and any cache of ours
    began = _cpu_seconds()
    return deliver(count(1), seconds) / (_cpu_seconds() - began)


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
