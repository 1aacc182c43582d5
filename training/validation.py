"""Validates a model. Ranks take different batches, or none, and all-reduce their counts once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from training.data.loader import Batch
from training.data.source import Images, Integers
from training.distributed.world import World
from training.engine.loss import score


@dataclass(frozen=True)
class Scores:
    images: int
    top1_hits: int
    top5_hits: int
    loss: float
    interrupted: bool

    @property
    def top1(self) -> float:
        return 100 * self.top1_hits / self.images

    @property
    def top5(self) -> float:
        return 100 * self.top5_hits / self.images


@torch.no_grad()
def validate(
    model: nn.Module,
    batches: Iterable[Batch],
    world: World,
    precision: str | None,
    flip: bool,
    should_stop: Callable[[], bool] = lambda: False,
) -> Scores:
    device = world.device
    model.eval()
    sums = torch.zeros(3, dtype=torch.float64, device=device.target)
    images, interrupted = 0, False
    for _, pixels, labels in batches:
        if interrupted := should_stop():
            break
        inputs = device.images(pixels)
        targets = device.upload(labels)
        with device.autocast(precision):
            logits = (model(inputs) + model(inputs.flip(3))) / 2 if flip else model(inputs)
        sums += score(logits, targets, cross_entropy(logits.float(), targets))
        images += len(labels)
    counts = torch.cat([sums.cpu(), torch.tensor([images, interrupted])])
    loss, top1, top5, total, interruptions = world.all_reduce(counts).tolist()
    return Scores(int(total), int(top1), int(top5), loss / max(total, 1), interruptions > 0)


def all_sizes(images: Images, world: World) -> Integers:
    """Returns every image's width and height. The ranks share the work of opening the files."""
    sizes = np.zeros((len(images.labels), 2), dtype=np.int64)
    mine = np.arange(world.rank, len(sizes), world.size)
    sizes[mine] = images.sizes(mine)
    return world.all_reduce(torch.from_numpy(sizes)).cpu().numpy()
