"""Runs a model's weights in fp32: on a dataset's validation images, or on any image files."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torchvision.models import ResNet18_Weights

from imagenet18.errors import UsageError
from imagenet18.paths import GENERATED_DATA
from imagenet18.progress import progress
from imagenet18.recipe.settings import TrainConfig
from imagenet18.text import warn
from training.checkpoint.weights import read_weights
from training.data import names, pictures
from training.data.batches import EvalConfig, eval_specs
from training.data.classes import Listing, order_warnings
from training.data.crops import centre_crops
from training.data.datasets import index_images, open_parts
from training.data.loader import Batch, batch_bytes, load
from training.data.names import imagenet_classes
from training.data.packed import read_manifest
from training.data.source import Dataset, Part, Pixels
from training.data.trees import Disk
from training.distributed.world import World
from training.engine.loss import ranked
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.sharpness import load_sample, measure_sharpness
from training.validation import (
    CPU_BATCH,
    all_sizes,
    classify,
    eval_config_of,
    output_names,
    ready_model,
    validate,
)

_PART: Part = ("validation", "")

_MOST_THREADS = 12


def evaluate(
    source: str,
    data: str,
    size: int | None = None,
    rect: bool | None = None,
    batch: int | None = None,
    arch: str | None = None,
    sharpness: dict[str, Any] | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """With `sharpness`, which holds any of the trainer's settings for it, that is measured too."""
    weights = read_weights(source, arch)
    eval_config = eval_config_of(weights, size, rect, batch)
    model, device = ready_model(weights, eval_config)
    world, known = World(device), output_names(weights)
    with open_for_scoring(data, ReadOptions(scoring=True, **reading)) as dataset:
        trained = weights.classes and names.respelled(weights.classes, dataset.classes)
        if trained and not weights.validation and set(trained).isdisjoint(dataset.classes):
            warn(f"Warning: the data has none of the weights' class names: {names.some(trained)}")
            trained = None  # another program's may be captions
        outputs, doubts = output_of_each_class(dataset.classes, trained, len(known))
        for warning in [*dataset.warnings, *doubts]:
            warn(f"Warning: {warning}")
        ((part, images),) = dataset.parts.items()
        sizes = all_sizes(images, world) if eval_config.rect else None
        largest = eval_config.batch if device.is_gpu else min(eval_config.batch, CPU_BATCH)
        specs = eval_specs(part, len(images.labels), sizes, eval_config, largest)
        workers = min(device.cores, 12) if device.is_gpu else 1
        size, labels = max(map(batch_bytes, specs)), np.array(outputs)
        with closing(load(dataset.parts, specs, workers, size, size)) as batches:
            relabelled: Iterator[Batch] = ((o, pixels, labels[own]) for o, pixels, own in batches)
            scores = validate(model, relabelled, world, "fp32", eval_config.flip)
        measured = {}
        if sharpness is not None:
            config = TrainConfig(**sharpness)
            sample = load_sample(dataset, part, eval_config, config, world)
            sample = [(pixels, labels[own]) for pixels, own in sample]
            most = len(sample) * config.sharpness_iterations
            with progress("Sharpness (ends early if it converges)", most) as advance:
                measured = measure_sharpness(model, sample, config, world, lambda: advance(1))

    shape_of = {}  # a group may have been cut into several passes
    done = 0
    for spec in specs:
        shape_of[done // eval_config.batch] = [spec.height, spec.width]
        done += len(spec.indices)
    in_the_data = dict(zip(outputs, dataset.classes, strict=True))
    return {
        "images": scores.images,
        "top1_hits": scores.top1_hits,
        "top5_hits": scores.top5_hits,
        "top1": scores.top1,
        "top5": scores.top5,
        "classes": len(outputs),
        "outputs": len(known),
        "validation": asdict(eval_config),
        "batch_shapes_hw": list(shape_of.values()),
        **measured,
        **scores.by_class([in_the_data.get(at, name) for at, name in enumerate(known)]),
    }


def output_of_each_class(
    found: list[str], trained: list[str] | None, outputs: int
) -> tuple[list[int], list[str]]:
    """Maps classes to outputs, by name where known. Also returns what was assumed."""
    subset = (
        f"the data has a subset of {len(found):,} classes, and is scored against all "
        f"{outputs:,} outputs of the model"
    )
    doubts = [subset] if len(found) < outputs else []
    numbered = all(name.isdecimal() for name in found)
    if trained is None and outputs == 1000 and set(found) <= set(imagenet_classes()):
        trained = imagenet_classes()
    if trained is not None:
        output = {name: index for index, name in enumerate(trained)}
        if unknown := set(found) - output.keys():
            raise UsageError(f"the model was not trained on these classes: {names.some(unknown)}")
        return [output[name] for name in found], doubts
    if len(found) == outputs:
        assumed = "with no class names to match, the outputs are taken to be in sorted order"
        return list(range(outputs)), order_warnings(found) if numbered else [assumed]
    if numbered and all(int(name) < outputs for name in found):
        assumed = "each class's number is taken for its output, which assumes the model's order"
        return [int(name) for name in found], [*doubts, assumed]
    raise UsageError(
        f"the model has {outputs} unnamed outputs, and the data has {len(found)} classes",
        "name each class folder by its output's number, or by its ImageNet WordNet id",
    )


@contextmanager
def open_for_scoring(location: str, options: ReadOptions) -> Iterator[Dataset]:
    """Yields the validation set, or if there are no splits, every image."""
    if location in GENERATED_DATA or read_manifest(Path(location)):
        if options.labels or options.val_on_test:
            raise UsageError(
                f"{location} has its own labels and splits", "give its source as --data"
            )
        yield open_parts(location, {_PART})
        return
    layout = recognise(location, options)
    with tempfile.TemporaryDirectory(prefix="imagenet18-") as scratch:
        listing: Listing = {}
        for number, sample in enumerate(layout.samples("validation")):
            path = layout.tree.where(sample.name)
            if sample.read or not isinstance(layout.tree, Disk):  # the loader needs files
                path = f"{scratch}/{number}-{Path(sample.name).name[-100:]}"
                Path(path).write_bytes(sample.content(layout.tree))
            if options.skip_bad and (problem := _decoding_error(path, sample.name)):
                layout.warnings.append(f"skipped {problem}")
            else:
                listing.setdefault(sample.key, []).append(path)
        if not listing:
            raise UsageError(f"{location} has no validation image that can be read")
        keys = names.in_label_order(listing)
        classes = [layout.class_names.get(key, key) for key in keys]
        yield Dataset(classes, {_PART: index_images(Path(), listing, keys)}, layout.warnings)


def _decoding_error(path: str, name: str) -> str | None:
    try:
        pictures.read_rgb(path, name)
    except pictures.DamagedImageError as error:
        return error.problem
    return None


@torch.no_grad()
def predict(
    source: str,
    paths: list[tuple[str, str]],
    top: int,
    size: int | None = None,
    arch: str | None = None,
    apply_exif: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yields a summary, and then each image's prediction or error.

    Each of `paths` is given as the user wrote it, and as an absolute path.
    """
    if not (count := sum(1 for _ in _files(paths))):
        places = names.some(written for written, _ in paths)
        raise UsageError(f"there are no images in {places}", "give JPEG, PNG or WebP files")
    weights = read_weights(source, arch)
    config = eval_config_of(weights, size, rect=False)
    model, device = ready_model(weights, config)
    classes = [{"class": name} for name in output_names(weights)]
    if output_names(weights) == imagenet_classes():
        english = ResNet18_Weights.DEFAULT.meta["categories"]
        classes = [each | {"name": name} for each, name in zip(classes, english, strict=True)]
    if not weights.classes:
        taken = "taken to be ImageNet's" if "name" in classes[0] else "given by number"
        warn(f"Note: the weights do not name their classes, so these are {taken}")
    yield {"images": count, "classes": classes}

    load = partial(_load, config=config, apply_exif=apply_exif)
    with ThreadPoolExecutor(min(device.cores, _MOST_THREADS)) as threads:
        files = _files(paths)
        while batch := list(islice(files, config.batch if device.is_gpu else CPU_BATCH)):
            good = []
            for (written, _), loaded in zip(batch, threads.map(load, batch), strict=True):
                if isinstance(loaded, str):
                    yield {"path": written, "error": loaded}
                else:
                    good.append((written, loaded))
            if not good:
                continue
            images = device.images(np.stack([pixels for _, pixels in good]))
            logits = classify(model, images, config.flip)
            best = ranked(logits, top)
            chances = logits.softmax(1).gather(1, best)
            for (written, _), *found in zip(good, best.tolist(), chances.tolist(), strict=True):
                guesses = [classes[o] | {"probability": p} for o, p in zip(*found, strict=True)]
                yield {"path": written, "top": guesses}


def _files(
    paths: Iterable[tuple[str, str]], above: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Yields the files that were named, and whatever in the folders should be an image."""
    for written, path in paths:
        if not Path(path).is_dir():
            wanted = names.is_image(Path(path).name) or names.is_unreadable_image(path)
            if wanted or not above or not Path(path).exists():
                yield written, path
        elif (real := os.path.realpath(path)) not in above:  # a link may lead back up
            try:
                inside = sorted(name for name in os.listdir(path) if not names.is_litter(name))  # noqa: PTH208
            except OSError:
                yield written, path
                continue
            below = ((str(Path(written, name)), f"{path}/{name}") for name in inside)
            yield from _files(below, (*above, real))


def _load(file: tuple[str, str], config: EvalConfig, apply_exif: bool) -> Pixels | str:
    """Returns the crop that validation would take, or what is wrong with the file."""
    written, path = file
    pixels = np.empty((1, config.size, config.size, 3), np.uint8)
    try:
        with pictures.opened(path, written) as opened:
            picture = pictures.to_rgb(ImageOps.exif_transpose(opened) if apply_exif else opened)
    except pictures.DamagedImageError as error:
        return error.problem.removeprefix(f"{written}: ")
    crop = centre_crops(np.array([picture.size]), config.short_side, config.size, config.size)
    pictures.paint([picture], crop, pixels)
    return pixels[0]  # type: ignore[no-any-return]
