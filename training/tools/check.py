"""Verifies a dataset: a pack by its checksums, and anything else by decoding every image."""

from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.progress import progress
from imagenet18.store import is_url, open_store
from imagenet18.text import warn
from training.data import names
from training.data.packed import read_manifest
from training.data.sheet import draw_sheet
from training.data.splits import find_splits
from training.data.trees import Disk
from training.packing import encoding
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.tools.prepare import class_names, damage_error, damaged_files, summary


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
    for warning in [] if warned else layout.warnings:
        warn(f"Warning: {warning}")
    damaged = []
    keys: dict[str, set[str]] = {split: set() for split in pack.SPLITS}
    counts = dict.fromkeys(pack.SPLITS, 0)
    with encoding.workers(layout.tree) as pool, progress("Decoding", layout.weight) as advance:
        for split in pack.SPLITS:
            decoded = encoding.encode_all(pool, layout.samples(split), split, encoding.Recipe([]))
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
