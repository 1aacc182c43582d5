"""The training loss, with mixup and CutMix, and the figures logged with it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from imagenet18.recipe.settings import TrainConfig


class PassInputs(NamedTuple):
    """All that differs between two passes of one shape. Tensors, so that a graph can read them."""

    images: Tensor
    labels: Tensor
    own_share: Tensor  # of each image, after mixup or CutMix
    loss_factor: Tensor  # the loss scale, times the pass's share of the step


def training_loss(logits: Tensor, inputs: PassInputs, config: TrainConfig) -> Tensor:
    logits, smoothing = logits.float(), config.label_smoothing
    loss = cross_entropy(logits, inputs.labels, label_smoothing=smoothing)
    if config.mixup or config.cutmix:
        other = cross_entropy(logits, inputs.labels.flip(0), label_smoothing=smoothing)
        return torch.lerp(other, loss, inputs.own_share)
    return loss


def ranked(logits: Tensor, top: int = 5) -> Tensor:
    """Returns each image's likeliest outputs, the first first."""
    return logits.topk(min(top, logits.shape[1])).indices


def score(logits: Tensor, labels: Tensor, loss: Tensor) -> Tensor:
    """Returns a batch's summed loss, top-1 hits and top-5 hits, on the device."""
    hits = ranked(logits) == labels[:, None]
    return torch.stack([loss.double() * len(labels), hits[:, 0].sum(), hits.sum()])


def mix(images: Tensor, mixup: float, cutmix: float, seed: int) -> tuple[Tensor, float]:
    """Mixes each image with the one at the batch's opposite end. Also returns its own share.

    With both alphas above zero, a batch gets mixup or CutMix with equal chance.
    """
    random = np.random.RandomState(seed)
    if not cutmix or (mixup and random.rand() < 0.5):
        own = float(random.beta(mixup, mixup))
        own = max(own, 1 - own)  # the same mixtures, and training accuracy keeps a meaning
        return images.lerp(images.flip(0), 1 - own), own
    height, width = images.shape[2:]
    side = math.sqrt(1 - random.beta(cutmix, cutmix))
    top, bottom = _span(height, side, random.rand())
    left, right = _span(width, side, random.rand())
    box = images[:, :, top:bottom, left:right]
    box.copy_(box.flip(0))
    return images, 1 - (bottom - top) * (right - left) / (height * width)


def _span(length: int, share: float, centre: float) -> tuple[int, int]:
    start, end = (round(length * (centre + sign * share / 2)) for sign in (-1, 1))
    return max(start, 0), min(end, length)
