"""Estimates a run's time and price, from the command to teardown."""

from dataclasses import dataclass, replace
from itertools import groupby

from imagenet18.plan.evidence import IMAGENET, could_be_imagenet, departure
from imagenet18.plan.fleet import DataSize, Fleet, Hardware
from imagenet18.plan.history import Measured
from imagenet18.plan.training import Training
from imagenet18.recipe.catalog import is_for_imagenet
from imagenet18.recipe.estimate import UNKNOWN_GPU, Basis, Scenario, epoch_of_the_target, estimate
from imagenet18.recipe.schedule import (
    IMAGENET_TRAIN_IMAGES,
    IMAGENET_VAL_IMAGES,
    Epoch,
    validated_epochs,
)
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES

GENERATED_SIZES = {"demo": DataSize(2560, 500, 10), "synthetic": IMAGENET}


@dataclass(frozen=True)
class Forecast:
    parts: list[tuple[str, float]]  # boot and data, or start-up; each phase, teardown
    epochs: dict[int, float]
    seconds: float  # of the whole schedule
    seconds_to_target: float | None
    fastest: float  # multiples of either
    slowest: float
    hourly_usd: float | None
    basis: Basis
    extension_seconds: float = 0  # the most that missing the target would add

    @property
    def seconds_with_extensions(self) -> float:
        return self.seconds + self.extension_seconds

    @property
    def expected_seconds(self) -> float:
        return self.seconds_to_target or self.seconds

    def usd(self, seconds: float) -> float | None:
        return self.hourly_usd and self.hourly_usd * seconds / 3600


def forecast(
    fleet: Fleet, training: Training, data: str, epochs_done: float, measured: Measured
) -> Forecast | None:
    """Returns None if neither the hardware nor an earlier run says how fast the fleet is."""
    settings, billing = training.settings, fleet.billing
    epochs_done = min(max(epochs_done, settings.start_epoch), len(training.epochs))
    epochs = training.epochs[min(int(epochs_done), len(training.epochs) - 1) :]
    size = fleet.data_size or IMAGENET
    images = size.train_images
    val_images = size.val_images or images * IMAGENET_VAL_IMAGES // IMAGENET_TRAIN_IMAGES
    if settings.short_epoch:
        images = min(images, SHORT_EPOCH_BATCHES * max(epoch.global_batch for epoch in epochs))
        val_images = min(val_images, images)
    hardware = fleet.hardware or Hardware("", UNKNOWN_GPU, 25)
    scenario = Scenario(
        epochs=epochs,
        images=images,
        machines=fleet.machines,
        gpu=hardware.gpu,
        gbit=hardware.gbit,
        arch=settings.arch,
        precision=settings.precision,
        graphed=settings.cuda_graphs and fleet.on_gpu,
        measured=measured.speeds,
        on_gpu=fleet.on_gpu,
        shares_cores=fleet.shares_cores,
        val_images=val_images,
        validated=validated_epochs(epochs, settings.val_every),
    )
    found = estimate(scenario)
    needs_a_time_limit = fleet.scheduled and fleet.on_gpu
    if not (fleet.hardware or needs_a_time_limit or found.basis.kind == "measured"):
        return None
    seconds = dict(zip((epoch.number for epoch in epochs), found.epochs, strict=True))
    seconds[epochs[0].number] *= 1 - max(0, epochs_done - epochs[0].number)
    parts = [
        (f"{phase.size} px from epoch {phase.start}", sum(seconds[epoch.number] for epoch in group))
        for phase, group in groupby(epochs, key=lambda epoch: epoch.data)
    ]
    before = billing.before if billing else [("start-up", measured.start_up_seconds)]
    parts = [*before, *parts, *(billing.after if billing else ())]
    total, to_target = sum(part for _, part in parts), None
    first = epoch_of_the_target(epochs)
    if first and _stops_at_its_target(training) and not departure(fleet, training, data):
        # Only a validation can end the run.
        last = min(number for number in scenario.validated if number >= first)
        to_target = total - sum(time for number, time in seconds.items() if number > last)
    extension_seconds = 0.0
    for added in possible_extensions(fleet, training, data):
        validated = validated_epochs(added, settings.val_every)
        extension = estimate(replace(scenario, epochs=added, validated=validated))
        extension_seconds += sum(extension.epochs)
    return Forecast(
        parts=parts,
        epochs=seconds,
        seconds=total,
        seconds_to_target=to_target,
        fastest=found.fastest,
        slowest=found.slowest,
        hourly_usd=billing.hourly_usd if billing else None,
        basis=found.basis,
        extension_seconds=extension_seconds,
    )


def possible_extensions(
    fleet: Fleet, training: Training, data: str
) -> tuple[tuple[Epoch, ...], ...]:
    """Returns the epochs of each extension. A run with no target has none to miss."""
    on_imagenet = could_be_imagenet(fleet, data)
    has_target = training.settings.target(training.schedule.target_top5, on_imagenet)
    return training.extensions if has_target else ()


def _stops_at_its_target(training: Training) -> bool:
    """True if the run ends at its schedule's target or a lower one, and its model could meet it."""
    settings, schedule = training.settings, training.schedule
    if settings.no_early_stop or settings.target_top1:
        return False
    if settings.arch != "resnet50" and not is_for_imagenet(schedule.name):
        return False
    return (settings.target_top5 or 0) <= (schedule.target_top5 or -1)
