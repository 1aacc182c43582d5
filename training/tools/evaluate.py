"""Scores a file of weights on a dataset's validation images, in fp32."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.text import warn
from training.checkpoint.files import decode_checkpoint, read_file
from training.checkpoint.weights import load_model
from training.data import names
from training.data.batches import EvalConfig, eval_specs
from training.data.crops import VALIDATION_MARGIN
from training.data.datasets import open_for_scoring
from training.data.loader import Batch, batch_bytes, load
from training.data.wordnet import imagenet_classes
from training.devices import choose_device
from training.distributed.world import World
from training.tools.check_model import shape_problem
from training.tools.export import read_sidecar
from training.validation import all_sizes, validate

_STANDARD = EvalConfig(size=224, short_side=255, rect=False, batch=128)
_LARGEST_CPU_BATCH = 16  # more is no faster there, and takes gigabytes


def evaluate(
    weights: str,
    data: str,
    size: int | None,
    rect: bool | None,
    batch: int | None,
    arch: str | None = None,
) -> dict[str, Any]:
    saved = read_sidecar(weights) | decode_checkpoint(read_file(weights), weights)
    model, outputs = load_model(saved, weights, arch)
    dataset = open_for_scoring(data)
    for warning in dataset.warnings:
        warn(f"Warning: {warning}")
    labels = np.array(output_of_each_class(dataset.classes, saved.get("classes"), outputs))
    eval_config = _eval_config(saved.get("validation"), size, rect, batch)
    height, width = eval_config.size, eval_config.size + 8 * eval_config.rect
    if problem := shape_problem(model.eval(), height, width):
        raise UsageError(
            f"the model cannot take {height} x {width} px images: {problem}",
            "leave out --size, or add --square",
        )

    world = World(choose_device(None, local_rank=0))
    on_gpu = world.device.is_gpu
    ((part, images),) = dataset.parts.items()
    sizes = all_sizes(images, world) if eval_config.rect else None
    largest = eval_config.batch if on_gpu else min(eval_config.batch, _LARGEST_CPU_BATCH)
    specs = eval_specs(part, len(images.labels), sizes, eval_config, largest)
    workers = min(world.device.cores, 12) if on_gpu else 1
    size = max(map(batch_bytes, specs))
    with closing(load(dataset.parts, specs, workers, size, size)) as batches:
        relabelled: Iterator[Batch] = ((o, pixels, labels[own]) for o, pixels, own in batches)
        scores = validate(
            model.to(world.device.target), relabelled, world, "fp32", eval_config.flip
        )

    shape_of = {}  # a group may have been cut into several passes
    done = 0
    for spec in specs:
        shape_of[done // eval_config.batch] = [spec.height, spec.width]
        done += len(spec.indices)
    return {
        "images": scores.images,
        "top1_hits": scores.top1_hits,
        "top5_hits": scores.top5_hits,
        "top1": scores.top1,
        "top5": scores.top5,
        "validation": asdict(eval_config),
        "batch_shapes_hw": list(shape_of.values()),
    }


def output_of_each_class(found: list[str], trained: list[str] | None, outputs: int) -> list[int]:
    """Maps classes to outputs, by name where known, so that a subset scores correctly."""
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


def _eval_config(
    own: dict[str, Any] | None, size: int | None, rect: bool | None, batch: int | None
) -> EvalConfig:
    """Returns the checkpoint's own validation settings, or the standard ones at another size."""
    eval_config = EvalConfig(**known_fields(EvalConfig, own)) if own else _STANDARD
    if size and size != eval_config.size:
        margin = 1 if eval_config.short_side == eval_config.size else VALIDATION_MARGIN
        eval_config = replace(_STANDARD, size=size, short_side=int(margin * size))
    rect = eval_config.rect if rect is None else rect
    return replace(eval_config, rect=rect, batch=batch or eval_config.batch)
