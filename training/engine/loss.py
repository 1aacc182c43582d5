"""The training loss and the figures logged with it."""

from typing import NamedTuple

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
