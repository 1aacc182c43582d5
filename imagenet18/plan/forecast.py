"""Estimates a run's time and price, from the command to teardown."""

from dataclasses import dataclass
from itertools import groupby

from imagenet18.plan.evidence import IMAGENET, departure
from imagenet18.plan.fleet import DataSize, Fleet, Hardware
from imagenet18.plan.history import Measured
from imagenet18.plan.training import Training
from imagenet18.recipe.catalog import is_for_imagenet
from imagenet18.recipe.estimate import Basis, Scenario, epoch_of_the_target, estimate
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES, validated_epochs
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
    hardware = fleet.hardware or Hardware("", "GPU", 25)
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
    hourly = billing.hourly_usd if billing else None
    return Forecast(
        parts, seconds, total, to_target, found.fastest, found.slowest, hourly, found.basis
    )


def _stops_at_its_target(training: Training) -> bool:
    """True if the run ends at its schedule's target or a lower one, and its model could meet it."""
    settings, schedule = training.settings, training.schedule
    if settings.no_early_stop or settings.target_top1:
        return False
    if settings.arch != "resnet50" and not is_for_imagenet(schedule.name):
        return False
    return (settings.target_top5 or 0) <= (schedule.target_top5 or -1)
