"""Packs a dataset: where the user says, or for a job that cannot read it in place."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from imagenet18.errors import Error, UsageError
from imagenet18.formats import pack
from imagenet18.formats.files import NewerFormatError, replacing
from imagenet18.formats.pack import Manifest
from imagenet18.parallel import in_parallel
from imagenet18.progress import progress
from imagenet18.store import is_url
from imagenet18.store.base import Store
from imagenet18.text import amount, warn
from training.data import names
from training.data.classes import check_classes, check_several
from training.data.packed import read_manifest
from training.data.pictures import DamagedImageError
from training.data.trees import Bucket
from training.packing import encoding
from training.packing.encoding import Encoded, PackOptions, encode
from training.packing.layout import Layout, ReadOptions
from training.packing.recognise import recognise
from training.packing.writer import Destination, Volume, writing_to

SHARD_IMAGES = 16_384  # about 1 GB at full size
_SPLITS = ("validation", "train")  # the small one first, since its labels are likelier to be wrong
_MOST_NAMED = 100
_BLOCK = 16 << 20

Volumes = dict[str, list[Volume]]
_TRIAL_IMAGES = 24


def prepare(
    source: str,
    destination: str,
    resolutions: list[str],
    max_side: int | None = None,
    apply_exif: bool = False,
    shard_images: int | None = None,
    profile: str | None = None,
    warned: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """`reading` has the fields of ReadOptions. If `warned`, the user has seen the warnings."""
    on_disk = not (is_url(source) or is_url(destination))
    if on_disk and Path(destination).resolve() == Path(source).resolve():
        raise UsageError("DEST is SOURCE, which must stay as it is", "give another DEST")
    options = ReadOptions(**reading)
    layout, val_fraction = recognise(source, options, profile), options.val_fraction
    if not warned:
        for warning in layout.warnings:
            warn(f"Warning: {warning}")
    recipe = PackOptions(resolutions, max_side, apply_exif)
    mark = fingerprint(layout, recipe, val_fraction)
    made_from = {"source": source, "layout": layout.kind, **asdict(recipe), "fingerprint": mark}
    with encoding.workers(layout.tree) as pool, writing_to(destination, profile) as target:
        marks = [mark, *_earlier_fingerprints(layout, recipe, val_fraction, target)]
        if finished := _finished_pack(target, marks):
            return summary(finished)
        target.begin(marks)
        volumes = _write_volumes(target, layout, recipe, pool, shard_images or SHARD_IMAGES)
        damaged = [line for split in _SPLITS for each in volumes[split] for line in each.damaged]
        if damaged and not options.skip_bad:
            raise damage_error(
                damaged,
                source,
                "add --skip-bad, which finishes at once without them; or replace them, and start "
                "again with an empty DEST",
            )
        for line in damaged[:_MOST_NAMED]:
            warn(f"Skipped {line}")
        manifest = _write_indexes(target, layout, volumes, resolutions, damaged, made_from)
        target.complete(manifest, volumes)
    return summary(manifest)


def summary(manifest: Manifest) -> dict[str, Any]:
    return {
        "classes": manifest.classes,
        "train_images": manifest.counts["train"],
        "val_images": manifest.counts["validation"],
        "skipped": manifest.skipped,
        "resolutions": manifest.resolutions,
        "bytes": manifest.size(manifest.files),
    }


def damage_error(damaged: list[str], source: str, fix: str) -> UsageError:
    listed = "\n  ".join(damaged[:_MOST_NAMED])
    if len(damaged) > _MOST_NAMED:
        listed += f"\n  and {len(damaged) - _MOST_NAMED:,} more"
    return UsageError(f"{len(damaged):,} damaged in {source}:\n  {listed}", fix)


def class_names(layout: Layout, keys: dict[str, set[str]], source: str) -> dict[str, str]:
    """Returns each class's key and name, in label order."""

    def named(split: str) -> list[str]:
        return [layout.class_names.get(key, key) for key in keys[split]]

    if not keys["validation"]:
        raise UsageError(f"{source} has no validation images")
    check_several(named("train"), source)
    check_classes(named("validation"), named("train"), "the validation set")
    return {key: layout.class_names.get(key, key) for key in names.in_label_order(keys["train"])}


def damaged_files(store: Store, manifest: Manifest) -> list[str]:
    """Verifies a pack's checksums, and returns a line for each file that fails."""

    def trouble(name: str) -> str | None:
        if name not in sizes:
            return f"{name}: missing"
        digest = hashlib.sha256()
        for offset in range(0, sizes[name], _BLOCK):
            block = store.read(name, offset, _BLOCK)
            digest.update(block)
            advance(len(block))
        sound = digest.hexdigest() == manifest.files[name]["sha256"]
        return None if sound else f"{name}: wrong checksum"

    sizes = store.sizes()
    with progress("Checking", manifest.size(manifest.files)) as advance:
        return list(filter(None, in_parallel(trouble, manifest.files, width=8)))


def _earlier_fingerprints(
    layout: Layout, recipe: PackOptions, val_fraction: float | None, target: Destination
) -> list[str]:
    """Returns what 845be47 called the same pack. It knew a bucket's files by name and size."""
    if isinstance(layout.tree, Bucket) and layout.tree.modified <= target.begun():
        return [fingerprint(layout, recipe, val_fraction, versions=False)]
    return []


def _finished_pack(target: Destination, marks: list[str]) -> Manifest | None:
    """Returns the pack that was asked for, if it is there and sound. Raises if another one is."""
    raw = target.read(pack.FILE)
    try:
        manifest = Manifest.decode(raw, target.place)
    except NewerFormatError:
        raise
    except Error:
        manifest = None
    if not manifest:
        if target.holds_only_a_pack() and (pack.FORMAT.encode() in raw or not raw.strip()):
            warn(f"The manifest in {target.place} is damaged, so the pack is made again")
            target.reopen(marks[0])
        return None
    if manifest.made_from["fingerprint"] not in marks:
        raise UsageError(f"{target.place} is a pack of other data or options", "give another DEST")
    if not (damaged := damaged_files(target.store, manifest)):
        return manifest
    warn(f"The pack in {target.place} is damaged ({damaged[0]}), so it is made again")
    target.reopen(marks[0])
    return None


def _write_volumes(
    target: Destination, layout: Layout, recipe: PackOptions, pool: ProcessPoolExecutor, each: int
) -> Volumes:
    """Writes volumes of `each` images, continuing after those already stored."""
    volumes = {split: target.stored_volumes(split) for split in _SPLITS}
    done = sum(volume.weight for split in _SPLITS for volume in volumes[split])
    warn(f"Packing {layout.kind}" + (f", from {done / layout.weight:.0%} on" if done else ""))
    _check_room(target, layout, recipe, done, each)
    with progress("Packing", layout.weight, done) as advance:
        for split, written in volumes.items():
            rest = islice(layout.samples(split), sum(volume.taken for volume in written), None)
            images = _counted(encoding.encode_all(pool, rest, split, recipe), advance)
            while True:
                batch = islice(images, each)
                volume = target.write_volume(split, len(written), recipe.resolutions, batch)
                if not volume.taken:
                    break
                written.append(volume)
    target.wait()
    return volumes


def _counted(images: Iterable[Encoded], advance: Callable[[float], None]) -> Iterator[Encoded]:
    for image in images:
        advance(image.sample.weight)
        yield image


def _check_room(
    target: Destination, layout: Layout, recipe: PackOptions, done: float, shard_images: int
) -> None:
    images, size = expected_size(layout, recipe)
    needed = size * (1 - done / layout.weight)
    if target.remote:  # one volume is being made while the one before is uploaded
        needed = min(needed, 2 * size * shard_images / max(images, 1))
    free = target.free_bytes()
    if needed * 1.1 > free:
        where = "the temporary folder" if target.remote else target.place
        raise UsageError(
            f"about {amount(needed * 1.1)} are needed in {where}, which has {amount(free)} free",
            "make room, or shrink the pack with --max-side",
        )


def _write_indexes(
    target: Destination,
    layout: Layout,
    volumes: Volumes,
    resolutions: list[str],
    damaged: list[str],
    made_from: dict[str, Any],
) -> Manifest:
    """Writes the indexes, sorted by class and name so that every layout trains alike."""
    keys = {split: {key for volume in volumes[split] for key in volume.keys} for split in _SPLITS}
    classes = class_names(layout, keys, made_from["source"])
    label_of = {key: label for label, key in enumerate(classes)}
    files: dict[str, dict[str, Any]] = {}
    counts = {}
    for split, written in volumes.items():
        for volume in written:
            labels = np.array([label_of[key] for key in volume.keys], np.uint32)
            volume.rows["label"] = labels[volume.rows["label"]]
            files |= volume.files
        rows = np.concatenate([volume.rows for volume in written])
        file_names = np.concatenate([volume.names for volume in written])
        order = np.lexsort((file_names, rows["label"][:, 0]))
        counts[split] = len(rows)
        for column, resolution in enumerate(resolutions):
            name = pack.index_name(split, resolution)
            files[name] = target.write_index(name, rows[order, column])
    identity = hashlib.sha256(json.dumps([list(classes.values()), files]).encode()).hexdigest()[:16]
    skipped = [line.rpartition(": ")[0] for line in damaged]
    return Manifest(
        identity, list(classes.values()), counts, resolutions, files, skipped, made_from
    )


def link_or_pack(source: str, link: str, packs: str, **recipe: Any) -> dict[str, Any]:
    """Links to the data if it can be read in place, and otherwise to a pack of it in `packs`."""
    path, links = Path(source).expanduser(), Path(link).parent.resolve()
    if (links / Path(link).name).exists():  # an earlier attempt has done it
        return {}
    links.mkdir(parents=True, exist_ok=True)
    if Path(f"{path}-sz").is_dir() and not recipe.keys() & vars(ReadOptions()).keys():
        _link(f"{link}-sz", f"{path}-sz")
    elif not path.exists():
        raise UsageError(f"there is no {path} on this node", "give a path that all nodes share")
    elif not (path / pack.FILE).is_file():
        found = survey(str(path), copied=False, **recipe)
        if mark := found.get("fingerprint"):
            path = _pack(path, Path(packs, mark[:16]).resolve(), links / "unfinished", recipe)
    _link(link, str(path))
    return {}


def _pack(source: Path, destination: Path, draft: Path, recipe: dict[str, Any]) -> Path:
    """Packs in the run's own folder first, since no lock could keep two jobs apart."""
    if not destination.exists():
        prepare(str(source), str(draft), **recipe)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            draft.rename(destination)
        if not destination.exists():
            return draft
        shutil.rmtree(draft, ignore_errors=True)  # another job was first
    return destination


def _link(link: str, target: str) -> None:
    with replacing(Path(link)) as tmp:
        tmp.symlink_to(target)


def survey(
    source: str, resolutions: list[str], max_side: int | None, copied: bool, **reading: Any
) -> dict[str, Any]:
    """Recognises a dataset, and estimates its pack's size from a few of its images.

    Unless the data must be `copied` to the nodes, class folders need no pack.
    """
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
