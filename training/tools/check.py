"""Verifies a dataset: a pack by its checksums, and anything else by decoding every image."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.files import replacing
from imagenet18.formats.pack import Manifest
from imagenet18.parallel import in_parallel
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from training.data import crops
from training.data.classes import find_split
from training.data.datasets import open_parts
from training.data.packed import read_manifest
from training.data.trees import Disk, s3_store
from training.packing import encoding
from training.packing.progress import progress
from training.packing.recognise import recognise
from training.tools.prepare import class_names, damage_error, summary

_BLOCK = 16 << 20
_CELL, _CAPTION, _COLUMNS, _ROWS = 128, 16, 8, 3


def check(
    path: str, val_fraction: float | None, skip_bad: bool, sheet: str | None, profile: str | None
) -> dict[str, Any]:
    if path.startswith("s3://"):
        if sheet:
            raise UsageError("a contact sheet needs data on this computer")
        store: Store = s3_store(path, profile)
        manifest = Manifest.decode(store.read(pack.FILE), path)
    else:
        store, manifest = FolderStore(Path(path)), read_manifest(Path(path))
    if (
        sheet
        and not manifest
        and not (Path(path).is_dir() and find_split(Disk(Path(path)), "", "train"))
    ):
        raise UsageError(
            "a contact sheet needs a pack, or a train folder", "run `data prepare` first"
        )
    found = (
        _check_pack(store, manifest, path)
        if manifest
        else _check_source(path, val_fraction, skip_bad, profile)
    )
    if not manifest and not path.startswith("s3://"):
        for resized in sorted(Path(f"{Path(path).absolute()}-sz").glob("[0-9]*/")):
            _check_source(str(resized), val_fraction, skip_bad, profile)
    if sheet:
        _draw_sheet(path, Path(sheet))
    return found


def _check_pack(store: Store, manifest: Manifest, path: str) -> dict[str, Any]:
    def trouble(name: str) -> str | None:
        if name not in sizes:
            return f"{name}: missing"
        digest = hashlib.sha256()
        for offset in range(0, sizes[name], _BLOCK):
            digest.update(block := store.read(name, offset, _BLOCK))
            advance(len(block))
        return (
            None
            if digest.hexdigest() == manifest.files[name]["sha256"]
            else f"{name}: wrong checksum"
        )

    sizes = store.sizes()
    with progress("Checking", manifest.size(manifest.files)) as advance:
        damaged = list(filter(None, in_parallel(trouble, manifest.files, width=8)))
    if damaged:
        raise damage_error(damaged, path, "copy those files again, or prepare the pack afresh")
    return summary(manifest)


def _check_source(
    path: str, val_fraction: float | None, skip_bad: bool, profile: str | None
) -> dict[str, Any]:
    layout, damaged = recognise(path, val_fraction, profile), []
    keys: dict[str, set[str]] = {split: set() for split in pack.SPLITS}
    counts = dict.fromkeys(pack.SPLITS, 0)
    with encoding.workers(layout.tree) as pool, progress("Decoding", layout.weight) as advance:
        for split in pack.SPLITS:
            for sample, _, damage in encoding.encode_all(
                pool, layout.samples(split), split, encoding.Recipe([])
            ):
                advance(sample.weight)
                if damage:
                    damaged.append(damage)
                else:
                    keys[split].add(sample.key)
                    counts[split] += 1
    if damaged and not skip_bad:
        raise damage_error(
            damaged, path, "replace them, or pack the rest with `data prepare --skip-bad`"
        )
    return {
        "classes": list(class_names(layout, keys, path).values()),
        "train_images": counts["train"],
        "val_images": counts["validation"],
        "skipped": [line.rpartition(": ")[0] for line in damaged],
    }


def _draw_sheet(path: str, output: Path) -> None:
    """Training crops above and validation crops below, made as the loader makes them."""
    dataset = open_parts(path, {("train", ""), ("validation", "")})
    sheet = Image.new("RGB", (_COLUMNS * _CELL, 2 * _ROWS * (_CELL + _CAPTION)), "white")
    pen = ImageDraw.Draw(sheet)
    for half, ((split, _), images) in enumerate(
        sorted(dataset.parts.items(), key=lambda part: part[0])
    ):
        indices = np.unique(
            np.linspace(0, len(images.labels) - 1, _COLUMNS * _ROWS).astype(np.int64)
        )
        sizes, pixels = images.sizes(indices), np.empty((len(indices), _CELL, _CELL, 3), np.uint8)
        chosen = crops.centre_crops(sizes, int(_CELL * crops.VALIDATION_MARGIN), _CELL, _CELL)
        if split == "train":
            chosen = crops.training_crops(sizes, crops.draws(0, 0, indices), 0.25, flip=True)
        images.render(indices, chosen, pixels)
        for cell, (index, crop) in enumerate(
            zip(indices, pixels, strict=True), half * _COLUMNS * _ROWS
        ):
            x, y = cell % _COLUMNS * _CELL, cell // _COLUMNS * (_CELL + _CAPTION)
            sheet.paste(Image.fromarray(crop), (x, y))
            label = int(images.labels[index])
            caption = f"{split[: 5 if split == 'train' else 3]} {label}: {dataset.classes[label]}"
            pen.text((x + 2, y + _CELL + 2), caption[:24], fill="black")
    with replacing(output) as draft:
        sheet.save(draft, "JPEG" if output.suffix.lower() in (".jpg", ".jpeg") else "PNG")
