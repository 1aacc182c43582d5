"""Sets a trained model up to classify images, alike for `eval`, `predict` and `export`."""

from dataclasses import replace

from torch import nn

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from training.checkpoint.matching import shape_problem
from training.checkpoint.weights import Weights, load_model
from training.data.batches import EvalConfig
from training.data.crops import VALIDATION_MARGIN
from training.data.names import imagenet_classes
from training.devices import choose_device
from training.devices.base import Device

CPU_BATCH = 16  # more is no faster there, and takes gigabytes
_STANDARD_BATCH = 128


def eval_config_of(
    weights: Weights, size: int | None = None, rect: bool | None = None, batch: int | None = None
) -> EvalConfig:
    """Returns the checkpoint's own validation settings, or the standard ones at another size."""

    def standard(size: int, margin: float) -> EvalConfig:
        return EvalConfig(size, int(margin * size), rect=False, batch=_STANDARD_BATCH)

    config = standard(weights.size, VALIDATION_MARGIN)
    if weights.validation:
        config = EvalConfig(**known_fields(EvalConfig, weights.validation))
    if size and size != config.size:
        config = standard(size, 1 if config.short_side == config.size else VALIDATION_MARGIN)
    return replace(config, rect=config.rect if rect is None else rect, batch=batch or config.batch)


def ready_model(weights: Weights, config: EvalConfig) -> tuple[nn.Module, Device]:
    """Returns the model on the fastest device, which normalises images as the weights need."""
    if weights.outputs == 1:
        raise UsageError(
            f"{weights.origin} has a single output, and a classifier needs one for each class",
            "give it to `launch` as --pretrained, which puts a new head on it",
        )
    model = load_model(weights)
    height, width = config.size, config.size + 8 * config.rect
    if problem := shape_problem(model, height, width):
        raise UsageError(
            f"the model cannot take {height} x {width} px images: {problem}",
            "leave out --size" + (", or add --square" if config.rect else ""),
        )
    device = choose_device(None, local_rank=0)
    device.normalise_with(weights.mean, weights.std)
    return model.to(device.target), device


def output_names(weights: Weights) -> list[str]:
    """Returns each output's class. Unnamed ones are ImageNet's if there are 1,000, or numbers."""
    numbers = [str(output) for output in range(weights.outputs or 0)]
    return weights.classes or (imagenet_classes() if len(numbers) == 1000 else numbers)
