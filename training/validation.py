"""Sets a trained model up to classify images, and scores it.

Ranks take different batches, or none, and all-reduce their counts once.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from training.checkpoint.matching import shape_problem
from training.checkpoint.weights import Weights, load_model
from training.data.batches import EvalConfig
from training.data.crops import VALIDATION_MARGIN
from training.data.loader import Batch
from training.data.names import imagenet_classes
from training.data.source import Images, Integers
from training.devices import choose_device
from training.devices.base import Device
from training.distributed.world import World
from training.engine.loss import ranked, score

_MOST_CONFUSIONS = 20
CPU_BATCH = 16  # more is no faster there, and takes gigabytes
_STANDARD_BATCH = 128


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
