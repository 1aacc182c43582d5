"""Recognises a dataset, and estimates its pack's size from a few of its images."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from imagenet18.formats import pack
from training.data.packed import read_manifest
from training.data.pictures import DamagedImageError
from training.packing.encoding import PackOptions, encode
from training.packing.layout import Layout, ReadOptions
from training.packing.recognise import recognise

_TRIAL_IMAGES = 24


def survey(
    source: str, resolutions: list[str], max_side: int | None, copied: bool, **reading: Any
) -> dict[str, Any]:
    """Unless the data must be `copied` to the nodes, class folders need no pack."""
    options = ReadOptions(**reading)
    read_manifest(Path(source))  # raises for an unfinished pack
    layout = recognise(source, options)
    found: dict[str, Any] = {
        "kind": layout.kind,
        "warnings": layout.warnings,
        "train_images": layout.train_images,
        "val_images": layout.val_images,
        "classes": layout.classes,
    }
    if layout.in_place and not copied:
        return found
    recipe = PackOptions(resolutions, max_side)
    images, size = expected_size(layout, recipe)
    return found | {
        "images": images,
        "train_images": layout.train_images or images,
        "bytes": size,
        "fingerprint": fingerprint(layout, recipe, options.val_fraction),
    }


def expected_size(layout: Layout, recipe: PackOptions) -> tuple[int, int]:
    """Estimates the number of images and bytes."""
    count = 0
    weight = 0.0
    size = 0
    for sample in islice(layout.samples("train"), _TRIAL_IMAGES):
        with suppress(DamagedImageError, OSError):
            records = encode(sample.content(layout.tree), sample.name, "train", recipe)
            size += sum(len(record.data) for record in records)
            count, weight = count + 1, weight + sample.weight
    scale = layout.weight / (weight or 1)
    return round(count * scale), round(size * scale)


def fingerprint(
    layout: Layout, recipe: PackOptions, val_fraction: float | None, versions: bool = True
) -> str:
    """Returns a hash of the options and of each file's name, size, and date or version."""
    digest = hashlib.sha256(json.dumps([pack.VERSION, asdict(recipe), val_fraction]).encode())
    digest.update(layout.version.encode())
    for path in layout.files():
        size, version = layout.tree.stamp(path)
        digest.update(ascii((path, (size, version if versions else 0))).encode())
    return digest.hexdigest()
