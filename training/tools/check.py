"""Verifies a dataset: a pack by its checksums, and anything else by decoding every image."""

import hashlib
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.parallel import in_parallel
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from training.data.classes import find_split
from training.data.packed import read_manifest
from training.data.sheet import draw_sheet
from training.data.trees import Disk, s3_store
from training.packing import encoding
from training.packing.progress import progress
from training.packing.recognise import recognise
from training.tools.prepare import class_names, damage_error, summary

_BLOCK = 16 << 20


def check(
    path: str, val_fraction: float | None, skip_bad: bool, sheet: str | None, profile: str | None
) -> dict[str, Any]:
    if path.startswith("s3://"):
        if sheet:
            raise UsageError("a contact sheet needs data on this computer")
        store: Store = s3_store(path, profile)
        manifest = Manifest.decode(store.read(pack.FILE), path)
    else:
        store = FolderStore(Path(path))
        manifest = read_manifest(Path(path))
    if sheet and not (manifest or _has_a_train_folder(Path(path))):
        problem = "a contact sheet needs a pack, or a train folder"
        raise UsageError(problem, "run `data prepare` first")
    if manifest:
        found = _check_pack(store, manifest, path)
    else:
        found = _check_source(path, val_fraction, skip_bad, profile)
    if not manifest and not path.startswith("s3://"):
        for resized in sorted(Path(f"{Path(path).absolute()}-sz").glob("[0-9]*/")):
            _check_source(str(resized), val_fraction, skip_bad, profile)
    if sheet:
        draw_sheet(path, Path(sheet))
    return found


def _has_a_train_folder(root: Path) -> bool:
    return root.is_dir() and bool(find_split(Disk(root), "", "train"))


def _check_pack(store: Store, manifest: Manifest, path: str) -> dict[str, Any]:
    def trouble(name: str) -> str | None:
        if name not in sizes:
            return f"{name}: missing"
        digest = hashlib.sha256()
        for offset in range(0, sizes[name], _BLOCK):
            digest.update(block := store.read(name, offset, _BLOCK))
            advance(len(block))
        sound = digest.hexdigest() == manifest.files[name]["sha256"]
        return None if sound else f"{name}: wrong checksum"

    sizes = store.sizes()
    with progress("Checking", manifest.size(manifest.files)) as advance:
        damaged = list(filter(None, in_parallel(trouble, manifest.files, width=8)))
    if damaged:
        raise damage_error(damaged, path, "copy those files again, or prepare the pack afresh")
    return summary(manifest)


def _check_source(
    path: str, val_fraction: float | None, skip_bad: bool, profile: str | None
) -> dict[str, Any]:
    layout = recognise(path, val_fraction, profile)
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
