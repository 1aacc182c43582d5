"""Estimates a schedule's seconds on 8 H100s, from its model's FLOPs and bytes. Needs no GPU.

    python -m benchmarks.arithmetic [SCHEDULE]
    python -m benchmarks.arithmetic --write [MODEL ...]

--write counts those models again, or all, and updates their rows of architectures.txt.
"""

import argparse
import re
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.common import table
from imagenet18.recipe import architectures
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Schedule, resolve
from imagenet18.recipe.settings import combine
from training.models import build_model

aten = torch.ops.aten

GPUS = 8
BATCH = 256
PEAK_FLOPS = 790e12
PEAK_BANDWIDTH = 3.0e12
# These two make a fully fused ResNet-50 agree with MLPerf's. Allow 25% either way.
PRODUCT_SLOWDOWN = 2
USUAL_BANDWIDTH = 2.4e12
OUTSIDE_SECONDS = 0.0035  # of a step: its reduction and its update
FIXED_SECONDS = 50  # of a run: start-up and validation

_VALUE_BYTES = 2
_PRODUCT_PASSES = 3  # forward, the input's gradient and the weight's
# Forward reads its input twice and writes once. Backward reads two tensors twice and writes once.
_BATCH_NORM_PASSES = 8
# Neither has the tag that would say so.
_FREE = (aten._unsafe_view, aten.empty)
_ACTIVATIONS = (aten.hardsigmoid_, aten.hardswish, aten.hardswish_, aten.hardtanh_)


class Layer(NamedTuple):
    """One operation's work, forward and backward. Only convolutions and matrices count FLOPs."""

    flops: int
    bytes: int

    @property
    def floor_seconds(self) -> float:
        return max(self.flops / PEAK_FLOPS, self.bytes / PEAK_BANDWIDTH)

    @property
    def seconds(self) -> float:
        return PRODUCT_SLOWDOWN * self.floor_seconds if self.flops else self.bytes / USUAL_BANDWIDTH


@dataclass(frozen=True)
class Phase:
    size: int
    epochs: int
    steps: int
    step_seconds: float

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or op.overloadpacket in _FREE):
            self.layers.append(_layer(op, args, kwargs or {}, result))
        return result


def _layer(op, args, kwargs, result) -> Layer:
    read, written = _sizes(args), _sizes(result)
    if formula := flop_registry.get(op.overloadpacket):
        flops = formula(*args, **kwargs, out_val=result)
        return Layer(_PRODUCT_PASSES * flops, _PRODUCT_PASSES * sum(read + written))
    if "batch_norm" in op.name():
        return Layer(0, _BATCH_NORM_PASSES * read[0])
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _ACTIVATIONS:
        # It is fused into the kernel before it, so only a second operand, as in a shortcut, moves.
        return Layer(0, 2 * (sum(read) - max(read)))
    return Layer(0, 2 * sum(read + written))


def _sizes(values) -> list[int]:
    return [_VALUE_BYTES * each.numel() for each in tree_leaves(values) if torch.is_tensor(each)]


def meta_model(arch: str, blurpool: bool = False) -> nn.Module:
    # A RegNet reads its widths from a tensor, which the meta device cannot do.
    with torch.device("cpu" if "regnet" in arch else "meta"):
        return build_model(arch, 1000, blurpool=blurpool).to("meta")


def count(model: nn.Module, size: int, batch: int = BATCH) -> list[Layer]:
    """Lists the work of a training pass in fp16, with fused kernels for batch norm."""
    images = torch.empty(batch, 3, size, size, device="meta")
    with _Counter() as counter:
        model(images)
    return counter.layers


def row_figures(model: nn.Module) -> tuple[float, float, float]:
    """Returns the multiply-adds, the traffic and the parameters, as architectures.txt has them."""
    layers = count(model, 224)
    gmacs = sum(layer.flops for layer in layers) / (2 * _PRODUCT_PASSES) / BATCH / 1e9
    megabytes = sum(layer.bytes for layer in layers) / BATCH / 1e6
    return gmacs, megabytes, sum(parameter.numel() for parameter in model.parameters()) / 1e6


def phases_of(schedule: Schedule) -> list[Phase]:
    settings = combine(schedule.trainer, {}, on_gpu=True)
    model = meta_model(settings.arch, settings.blurpool)
    phases = []
    for data, group in groupby(resolve(schedule, GPUS), key=lambda epoch: epoch.data):
        epochs = list(group)
        steps = sum(epoch.steps(IMAGENET_TRAIN_IMAGES) for epoch in epochs)
        inside = sum(layer.seconds for layer in count(model, data.size, epochs[0].batch))
        phases.append(Phase(data.size, len(epochs), steps, inside + OUTSIDE_SECONDS))
    return phases


def total_seconds(phases: list[Phase]) -> float:
    return FIXED_SECONDS + sum(phase.seconds for phase in phases)


def print_schedule(name: str) -> None:
    phases = phases_of(load_schedule(name))
    rows = [
        (p.epochs, p.size, f"{p.steps:,}", f"{1000 * p.step_seconds:.1f}", f"{p.seconds:.0f}")
        for p in phases
    ]
    rows.append(("Start-up and validation", "", "", "", FIXED_SECONDS))
    print(*table(("Epochs", "px", "Steps", "ms a step", "Seconds"), rows), sep="\n")
    print(f"\n{name}: an estimated {total_seconds(phases):.0f} s on {GPUS} H100s")


def write_rows(names: list[str]) -> None:
    path = Path(architectures.__file__).with_suffix(".txt")
    text = path.read_text()
    for name in names:
        gmacs, megabytes, parameters = row_figures(meta_model(name))
        row = f"{name:<20} {gmacs:6.2f} {megabytes:7.1f} {parameters:6.1f}"
        text = re.sub(rf"(?m)^{name}( +\S+){{3}}", row, text)
        print(row)
    path.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("schedule", nargs="?", default="sprint")
    parser.add_argument("--write", nargs="*", metavar="MODEL")
    arguments = parser.parse_args()
    if arguments.write is None:
        print_schedule(arguments.schedule)
    elif unlisted := set(arguments.write) - architectures.listed().keys():
        parser.error(f"architectures.txt has no row for {min(unlisted)}; copy a similar model's")
    else:
        write_rows(arguments.write or list(architectures.listed()))
