"""Scores a model's weights on a dataset's validation images, in fp32."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np

from imagenet18.errors import UsageError
from imagenet18.progress import progress
from imagenet18.recipe.settings import TrainConfig
from imagenet18.text import warn
from training.checkpoint.weights import read_weights
from training.data import names
from training.data.batches import eval_specs
from training.data.classes import order_warnings
from training.data.loader import Batch, batch_bytes, load
from training.data.wordnet import imagenet_classes
from training.distributed.world import World
from training.inference import CPU_BATCH, eval_config_of, output_names, ready_model
from training.packing.layout import ReadOptions
from training.packing.scoring import open_for_scoring
from training.sharpness import load_sample, measure_sharpness
from training.validation import all_sizes, validate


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
