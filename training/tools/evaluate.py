"""Scores a file of weights on a dataset's validation images, in fp32."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.views.text import warn
from training.checkpoints import decode_checkpoint, read_file
from training.data import names
from training.data.crops import VALIDATION_MARGIN
from training.data.datasets import open_for_scoring
from training.data.loader import Batch, batch_bytes, load
from training.data.orders import Protocol, validation_orders
from training.data.wordnet import imagenet_classes
from training.device import choose_device
from training.model import model_from_weights
from training.tools.export import read_sidecar
from training.validation import all_sizes, validate
from training.world import World

_STANDARD = Protocol(size=224, short_side=255, rect=False, batch=128)
_LARGEST_CPU_BATCH = 16  # more is no faster there, and takes gigabytes


def evaluate(
    weights: str, data: str, size: int | None, rect: bool | None, batch: int | None
) -> dict[str, Any]:
    saved = read_sidecar(weights) | decode_checkpoint(read_file(weights), weights)
    model = model_from_weights(saved["model"], weights, saved.get("blurpool", False))
    dataset = open_for_scoring(data)
    for warning in dataset.warnings:
        warn(f"Warning: {warning}")
    outputs = len(saved["model"]["fc.weight"])
    labels = np.array(output_of_each_class(dataset.classes, saved.get("classes"), outputs))
    protocol = _protocol(saved.get("validation"), size, rect, batch)

    world = World(choose_device(None, local_rank=0))
    on_gpu = world.device.is_gpu
    ((part, images),) = dataset.parts.items()
    sizes = all_sizes(images, world) if protocol.rect else None
    largest = protocol.batch if on_gpu else min(protocol.batch, _LARGEST_CPU_BATCH)
    orders = validation_orders(part, len(images.labels), sizes, protocol, largest)
    workers = min(os.cpu_count() or 1, 12) if on_gpu else 1
    size = max(map(batch_bytes, orders))
    with closing(load(dataset.parts, orders, workers, size, size)) as batches:
        relabelled: Iterator[Batch] = ((o, pixels, labels[own]) for o, pixels, own in batches)
        scores = validate(model.to(world.device.target), relabelled, world, "fp32", protocol.flip)

    shape_of = {}  # a group may have been cut into several passes
    done = 0
    for order in orders:
        shape_of[done // protocol.batch] = [order.height, order.width]
        done += len(order.indices)
    return {
        "images": scores.images,
        "top1_hits": scores.top1_hits,
        "top5_hits": scores.top5_hits,
        "top1": scores.top1,
        "top5": scores.top5,
        "validation": asdict(protocol),
        "batch_shapes_hw": list(shape_of.values()),
    }


def output_of_each_class(found: list[str], trained: list[str] | None, outputs: int) -> list[int]:
    """By name wherever names are known, so that a subset of the classes scores correctly."""
    if trained is None and outputs == 1000 and set(found) <= set(imagenet_classes()):
        trained = imagenet_classes()
    if trained is not None:
        output = {name: index for index, name in enumerate(trained)}
        if unknown := set(found) - output.keys():
            raise UsageError(f"the model was not trained on these classes: {names.some(unknown)}")
        return [output[name] for name in found]
    if len(found) == outputs:
        return list(range(outputs))
    if all(name.isdecimal() and int(name) < outputs for name in found):
        return [int(name) for name in found]
    raise UsageError(
        f"the model has {outputs} unnamed outputs, and the data has {len(found)} classes",
        "name each class folder by its output's number, or by its ImageNet WordNet id",
    )


def _protocol(
    own: dict[str, Any] | None, size: int | None, rect: bool | None, batch: int | None
) -> Protocol:
    """Left alone, a checkpoint is scored as its run scored it. A new size starts afresh."""
    protocol = Protocol(**known_fields(Protocol, own)) if own else _STANDARD
    if size and size != protocol.size:
        margin = 1 if protocol.short_side == protocol.size else VALIDATION_MARGIN
        protocol = replace(_STANDARD, size=size, short_side=int(margin * size))
    rect = protocol.rect if rect is None else rect
    return replace(protocol, rect=rect, batch=batch or protocol.batch)
