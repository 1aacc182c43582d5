"""A checked schedule, and what it means for each epoch on a given number of processes."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

IMAGENET_TRAIN_IMAGES = 1_281_167
IMAGENET_VAL_IMAGES = 50_000
IMAGENET_TARGET_TOP5 = 93  # DAWNBench's

# At 32 px a ResNet's last feature map is one pixel, and batch norm cannot work on one value.
MIN_BATCH = 2


@dataclass(frozen=True)
class DataPhase:
    """What to load from epoch `start` on. A `keep_dl` phase arrives with its loader's values."""

    start: int
    size: int
    batch: int
    val_batch: int
    trndir: str = ""
    valdir: str = ""
    min_scale: float = 0.08
    rect_val: bool = False
    val_size: int | None = None
    keep_dl: bool = False


@dataclass(frozen=True)
class LrPhase:
    """A learning rate that goes from `first` at epoch `start` to `last` at epoch `end`."""

    start: int
    end: int
    first: float
    last: float
    epoch_step: bool = False
    momentum: tuple[float, float] | None = None  # its first and last, if it is not the trainer's
    shape: str = "linear"

    def at(self, epoch: int, step: int, steps: int) -> float:
        return self.along(self.first, self.last, epoch, step, steps)

    def along(self, first: float, last: float, epoch: int, step: int, steps: int) -> float:
        """Interpolates. `step` counts from 1, so a ramp skips `first` and ends on `last`."""
        if first == last:
            return first
        done = (epoch - self.start) * steps + (0 if self.epoch_step else step)
        total = (self.end - self.start) * steps
        if done == total:  # or rounding could leave a rate just below 0
            return last
        if self.shape == "cosine":
            return last + (first - last) * (1 + math.cos(math.pi * done / total)) / 2
        return first + (last - first) * done / total


@dataclass(frozen=True)
class Schedule:
    name: str
    data: tuple[DataPhase, ...]
    lr_phases: tuple[LrPhase, ...]
    epochs: int
    machines: int | None  # the fleet that it was tuned for; without one, `bs` is taken as written
    gpus_per_machine: int
    target_top5: float | None
    trainer: dict[str, Any]
    written: dict[str, Any]  # the same schedule as plain data, less its `trainer` section
    warnings: tuple[str, ...] = ()

    @property
    def variants(self) -> list[str]:
        """The resized copies of the data that it reads, in the order that it needs them."""
        return list(dict.fromkeys(name for p in self.data for name in (p.trndir, p.valdir)))

    @property
    def peak_lr(self) -> float:
        return max(lr for phase in self.lr_phases for lr in (phase.first, phase.last))

    @property
    def decay_start(self) -> int:
        """The epoch at which the last learning-rate phase starts."""
        return self.lr_phases[-1].start

    @property
    def can_extend(self) -> bool:
        """True if there is an epoch before the final decay, for a miss to go back to."""
        return self.decay_start > 0

    def first_batch(self, world: int) -> int:
        """Returns the global batch of epoch 0, as it is written."""
        return self.data[0].batch * (self.tuned_world or world)

    @property
    def tuned_world(self) -> int | None:
        return self.machines * self.gpus_per_machine if self.machines else None


@dataclass(frozen=True)
class Epoch:
    number: int
    data: DataPhase
    lr_phase: LrPhase
    world: int
    batch: int  # one process's share of an optimiser step
    passes: int  # forward passes that the share is cut into
    lr_scale: float  # not 1 where the global batch had to be rounded
    in_last_phase: bool = False  # it reads the same images, at the same size, as the last epoch
    extra: bool = False  # it comes after the schedule's end
    frozen: bool = False  # only the head is trained
    warmup_steps: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch * self.world

    @property
    def pass_shape(self) -> tuple[int, int]:
        """The images in one forward pass, and their size."""
        return self.batch // self.passes, self.data.size

    def steps(self, images: int) -> int:
        return math.ceil(images / self.global_batch)

    def lr(self, step: int, steps: int) -> float:
        warmup = min(1, step / min(self.warmup_steps, steps)) if self.warmup_steps else 1
        return self.lr_phase.at(self.number, step, steps) * self.lr_scale * warmup

    def momentum(self, step: int, steps: int, otherwise: float) -> float:
        first, last = self.lr_phase.momentum or (otherwise, otherwise)
        return self.lr_phase.along(first, last, self.number, step, steps)


def resolve(
    schedule: Schedule,
    world: int,
    micro_batch: int | None = None,
    passes: int | None = None,
    batch_scale: Fraction = Fraction(1),
) -> tuple[Epoch, ...]:
    """Returns every epoch on `world` processes, at `batch_scale` times the tuned global batch."""
    epochs = []
    last_phase = max(p.start for p in schedule.data if p is schedule.data[0] or not p.keep_dl)
    for number in range(schedule.epochs):
        data = _current(schedule.data, number)
        tuned = data.batch * (schedule.tuned_world or world) * batch_scale
        share = max(round(tuned / world), min(MIN_BATCH, data.batch))
        wanted = passes or math.ceil(
            share / (micro_batch or data.batch * max(Fraction(1), batch_scale))
        )
        epochs.append(
            Epoch(
                number=number,
                data=data,
                lr_phase=_current(schedule.lr_phases, number),
                world=world,
                batch=share,
                passes=max(1, min(wanted, share // MIN_BATCH)),
                lr_scale=float(share * world / tuned),
                in_last_phase=number >= last_phase,
            )
        )
    return tuple(epochs)


def extend(epochs: tuple[Epoch, ...], extra: int) -> tuple[Epoch, ...]:
    """Adds `extra` epochs, each with the data and the learning rates of the last."""
    last = epochs[-1]
    return epochs + tuple(
        replace(
            last,
            number=last.number + shift,
            lr_phase=replace(
                last.lr_phase, start=last.lr_phase.start + shift, end=last.lr_phase.end + shift
            ),
            extra=True,
            warmup_steps=0,
        )
        for shift in range(1, extra + 1)
    )


def with_size(schedule: Schedule, size: int | None) -> Schedule:
    """Trains and validates every phase on squares of one size."""
    if size is None:
        return schedule

    def source(variant: str) -> str:
        side = variant.removeprefix("-sz/")
        return "" if side.isdecimal() and int(side) < size else variant

    data = tuple(
        replace(
            phase,
            size=size,
            val_size=None,
            rect_val=False,
            trndir=source(phase.trndir),
            valdir=source(phase.valdir),
        )
        for phase in schedule.data
    )
    return replace(schedule, data=data)


def scale_lr(schedule: Schedule, factor: float) -> Schedule:
    phases = (replace(p, first=p.first * factor, last=p.last * factor) for p in schedule.lr_phases)
    return replace(schedule, lr_phases=tuple(phases))


def validated_epochs(epochs: tuple[Epoch, ...], val_every: int) -> set[int]:
    """Returns the numbers of every `val_every`-th epoch, the schedule's last, and any extra."""
    every = val_every or math.inf
    return {
        epoch.number
        for epoch, following in zip(epochs, [*epochs[1:], None], strict=True)
        if not following or following.extra or (epoch.number + 1) % every == 0
    }


def phase_starts(epochs: tuple[Epoch, ...]) -> list[Epoch]:
    return [epoch for epoch in epochs if epoch.number == epoch.data.start]


def stretch(schedule: Schedule, epochs: int | None) -> Schedule:
    """Scales the schedule to `epochs`. The first and last phases are kept as long as possible."""
    if epochs is None or epochs == schedule.epochs:
        return schedule

    def scaled(epoch: int) -> int:
        if epoch in (0, schedule.epochs):
            return epochs if epoch else 0
        return min(max(round(epoch * epochs / schedule.epochs), 1), epochs - 1)

    # Where two phases land on one epoch, the later one stays.
    data = {scaled(p.start): replace(p, start=scaled(p.start)) for p in schedule.data}
    lr_phases = {}
    for phase in schedule.lr_phases:
        start = scaled(phase.start)
        lr_phases[start] = replace(phase, start=start, end=max(scaled(phase.end), start + 1))
    return replace(
        schedule, data=tuple(data.values()), lr_phases=tuple(lr_phases.values()), epochs=epochs
    )


_Phase = TypeVar("_Phase", DataPhase, LrPhase)


def _current(phases: tuple[_Phase, ...], epoch: int) -> _Phase:
    return phases[bisect_right(phases, epoch, key=lambda phase: phase.start) - 1]
