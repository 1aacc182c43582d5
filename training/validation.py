"""Validates a model. Ranks take different batches, or none, and all-reduce their counts once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from training.data.loader import Batch
from training.data.source import Images, Integers
from training.distributed.world import World
from training.engine.loss import ranked, score

_MOST_CONFUSIONS = 20


@dataclass(frozen=True)
class Scores:
    images: int
    top1_hits: int
    top5_hits: int
    loss: float
    interrupted: bool
    pairs: Counter[tuple[int, int]]  # how often each label met each prediction

    @property
    def top1(self) -> float:
        return 100 * self.top1_hits / self.images

    @property
    def top5(self) -> float:
        return 100 * self.top5_hits / self.images

    def by_class(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns each class's hits, and the commonest confusions. `names` are the outputs'."""
        images = Counter(label for label, _ in self.pairs.elements())
        wrong = sorted((-count, *pair) for pair, count in self.pairs.items() if pair[0] != pair[1])
        return {
            "per_class": [
                {"class": names[label], "images": count, "top1_hits": self.pairs[label, label]}
                for label, count in sorted(images.items())
            ],
            "confusions": [
                {"class": names[label], "predicted": names[predicted], "images": -negated}
                for negated, label, predicted in wrong[:_MOST_CONFUSIONS]
            ],
        }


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
    pairs = [torch.zeros(0, 2, dtype=torch.int64, device=device.target)]
    images, interrupted = 0, False
    for _, pixels, labels in batches:
        if interrupted := should_stop():
            break
        inputs = device.images(pixels)
        targets = device.upload(labels)
        with device.autocast(precision):
            logits = classify(model, inputs, flip)
        pairs.append(torch.stack([targets, ranked(logits)[:, 0]], dim=1))
        sums += score(logits, targets, cross_entropy(logits.float(), targets))
        images += len(labels)
    counts = torch.cat([sums.cpu(), torch.tensor([images, interrupted])])
    loss, top1, top5, total, interruptions = world.all_reduce(counts).tolist()
    counted = _count_pairs(torch.cat(pairs), world)
    return Scores(
        int(total), int(top1), int(top5), loss / max(total, 1), interruptions > 0, counted
    )


def classify(model: nn.Module, images: torch.Tensor, flip: bool) -> torch.Tensor:
    """Returns the logits; with `flip`, their mean over each image and its mirror image."""
    logits: torch.Tensor = (model(images) + model(images.flip(3))) / 2 if flip else model(images)
    return logits


def _count_pairs(mine: torch.Tensor, world: World) -> Counter[tuple[int, int]]:
    """Counts the rows of all ranks. A confusion matrix would be too large for many classes."""
    lengths = world.all_gather(torch.tensor([len(mine)], device=mine.device))
    padding = (0, 0, 0, max(1, *lengths.flatten().tolist()) - len(mine))
    rows = world.all_gather(nn.functional.pad(mine, padding, value=-1)).view(-1, 2).tolist()
    return Counter((label, predicted) for label, predicted in rows if label >= 0)


def all_sizes(images: Images, world: World) -> Integers:
    """Returns every image's width and height. The ranks share the work of opening the files."""
    sizes = np.zeros((len(images.labels), 2), dtype=np.int64)
    mine = np.arange(world.rank, len(sizes), world.size)
    sizes[mine] = images.sizes(mine)
    return world.all_reduce(torch.from_numpy(sizes)).cpu().numpy()
