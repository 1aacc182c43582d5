"""Classifies image files in fp32, a batch at a time, so that any number fit in memory."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torchvision.models import ResNet18_Weights

from imagenet18.errors import UsageError
from imagenet18.text import warn
from training.checkpoint.weights import read_weights
from training.data import names, pictures
from training.data.batches import EvalConfig
from training.data.crops import centre_crops
from training.data.source import Pixels
from training.data.wordnet import imagenet_classes
from training.engine.loss import ranked
from training.inference import CPU_BATCH, eval_config_of, output_names, ready_model
from training.validation import classify

_MOST_THREADS = 12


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
