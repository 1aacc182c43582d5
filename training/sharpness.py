"""Sharpness: the largest eigenvalue of the loss's Hessian, by power iteration over a sample.

The loss is the mean cross-entropy of the sample, in fp32, with the model in evaluation mode. Each
rank takes a share of the images, and the ranks add up their Hessian-vector products.
"""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, hardsigmoid, relu6
from torch.overrides import TorchFunctionMode

from imagenet18.errors import Error
from imagenet18.recipe.settings import TrainConfig
from training.data.batches import EvalConfig, EvalSpec
from training.data.loader import batch_bytes, load
from training.data.source import Dataset, Integers, Part, Pixels
from training.distributed.world import World

# In one pass. A second derivative keeps several times the activations that training does.
_MOST_PIXELS, _MOST_IMAGES = 8 * 224**2, 64

Sample = list[tuple[Pixels, Integers]]  # one rank's batches, with their labels


@dataclass(frozen=True)
class Eigenvalue:
    value: float
    iterations: int
    residual: float  # |Hv - value v| / |value|; some eigenvalue is within this share of `value`
    converged: bool


def load_sample(
    dataset: Dataset, part: Part, eval_config: EvalConfig, config: TrainConfig, world: World
) -> Sample:
    """Loads this rank's share of evenly spaced images, as central squares.

    The images are in order of class, so each class has its part of the sample.
    """
    count = len(dataset.parts[part].labels)
    images = min(config.sharpness_images, count)
    mine = (np.arange(images) * count // images)[world.rank :: world.size]
    side = eval_config.size
    batch = max(1, min(_MOST_PIXELS // side**2, _MOST_IMAGES, config.micro_batch or _MOST_IMAGES))
    specs = [
        EvalSpec(part, mine[start : start + batch], eval_config.short_side, side, side)
        for start in range(0, len(mine), batch)
    ]
    size = max(map(batch_bytes, specs), default=0)
    return [(pixels.copy(), labels) for _, pixels, labels in load(dataset.parts, specs, 0, 0, size)]


def measure_sharpness(
    model: nn.Module,
    sample: Sample,
    config: TrainConfig,
    world: World,
    on_batch: Callable[[], None] = lambda: None,
    on_iteration: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Returns the keys that `eval` and the `sharpness` event share. Every rank must call this."""
    model = copy.deepcopy(model).eval().requires_grad_()
    parameters = list(model.parameters())
    length = sum(parameter.numel() for parameter in parameters)
    images = int(world.all_reduce(torch.tensor(sum(len(labels) for _, labels in sample))))

    def multiply(vector: Tensor) -> Tensor:
        total = torch.zeros_like(vector)
        for pixels, labels in sample:
            on_batch()
            logits = model(world.device.images(pixels))
            loss = cross_entropy(logits, world.device.upload(labels), reduction="sum") / images
            derivative = _gradient(loss, parameters, create_graph=True).dot(vector)
            total += _gradient(derivative, parameters)
        on_iteration()
        world.all_reduce_async(total)()
        return total

    start = np.random.RandomState(0).standard_normal(length).astype(np.float32)
    # Fused attention has no second derivative, and TF32 has too few digits for the tolerance.
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact, sdpa_kernel(SDPBackend.MATH), _TwiceDifferentiable():
        limits = config.sharpness_tolerance, config.sharpness_iterations
        found = power_iteration(multiply, world.device.upload(start), *limits, world.all)
    return {
        "sharpness": found.value,
        "sharpness_images": images,
        "sharpness_iterations": found.iterations,
        "sharpness_residual": found.residual,
        "sharpness_converged": found.converged,
    }


def power_iteration(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerance: float,
    most_iterations: int,
    on_all_ranks: Callable[[bool], bool] = bool,
) -> Eigenvalue:
    """Finds the largest eigenvalue of a symmetric H, with one product in each iteration.

    Unshifted, it would find the largest in magnitude, which may be negative. So each iteration
    goes from v to (H - s)v with the shift s that makes the Rayleigh quotient greatest. That is a
    rotation in the plane of v and its residual, and the estimate only rises.
    """
    vector = start / math.sqrt(_dot(start, start))
    product, iterations = multiply(vector), 1
    while True:
        value = _dot(vector, product) / _dot(vector, vector)
        residual = product - value * vector
        length = math.sqrt(_dot(residual, residual))
        if not math.isfinite(length):
            raise Error(
                "the Hessian is not finite: training diverged, or the model has no second "
                "derivative here, as Swin V2 has none at a size that it pads",
                "try an earlier checkpoint, or the --size that the model was made for",
            )
        converged = on_all_ranks(length <= tolerance * abs(value))
        if converged or iterations == most_iterations:
            return Eigenvalue(value, iterations, length / abs(value) if value else 0, converged)
        direction = residual / length
        direction_product = multiply(direction)
        iterations += 1
        angle = math.atan2(2 * length, value - _dot(direction, direction_product)) / 2
        vector = math.cos(angle) * vector + math.sin(angle) * direction
        product = math.cos(angle) * product + math.sin(angle) * direction_product


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum(dtype=torch.float64))


def _gradient(value: Tensor, parameters: list[nn.Parameter], create_graph: bool = False) -> Tensor:
    try:
        parts = torch.autograd.grad(
            value, parameters, create_graph=create_graph, materialize_grads=True
        )
    except RuntimeError as error:
        if not re.search("not implemented|differentiate twice", str(error)):
            raise
        raise Error(
            f"the model has no second derivative in torch: {error}", "leave out --sharpness"
        ) from error
    return torch.cat([part.flatten() for part in parts])


class _TwiceDifferentiable(TorchFunctionMode):
    """Replaces MobileNetV3's hard sigmoid, which has no second derivative in torch, by ReLU6."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return relu6(args[0] + 3) / 6 if func is hardsigmoid else func(*args, **(kwargs or {}))
