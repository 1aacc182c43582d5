"""Estimates a run's time and price, from the command to teardown."""

from dataclasses import dataclass
from itertools import groupby

from imagenet18.formats.record import Speed
from imagenet18.paths import GENERATED_DATA
from imagenet18.plan.fleet import Fleet, Hardware
from imagenet18.plan.training import Training
from imagenet18.recipe.estimate import Basis, Scenario, epoch_of_the_target, estimate
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, TrainConfig

DEMO_TRAIN_IMAGES = 2560


@dataclass(frozen=True)
class Forecast:
    parts: list[tuple[str, float]]  # boot, data, each phase, teardown
    epochs: dict[int, float]
    seconds: float  # of the whole schedule
    seconds_to_target: float | None
    fastest: float  # multiples of either
    slowest: float
    hourly_usd: float | None
    basis: Basis

    @property
    def expected_seconds(self) -> float:
        return self.seconds_to_target or self.seconds

    def usd(self, seconds: float) -> float | None:
        return self.hourly_usd and self.hourly_usd * seconds / 3600


def forecast(
    fleet: Fleet, training: Training, data: str, first_epoch: int, measured: tuple[Speed, ...]
) -> Forecast | None:
    """Returns None if neither the hardware nor an earlier run says how fast the fleet is."""
    settings, billing = training.settings, fleet.billing
    epochs = training.epochs[
        min(max(first_epoch, settings.start_epoch), len(training.epochs) - 1) :
    ]
    images = fleet.train_images or (DEMO_TRAIN_IMAGES if data == "demo" else IMAGENET_TRAIN_IMAGES)
    if settings.short_epoch:
        images = min(images, SHORT_EPOCH_BATCHES * max(epoch.global_batch for epoch in epochs))
    hardware = fleet.hardware or Hardware("", "GPU", 25)
    scenario = Scenario(
        epochs=epochs,
        images=images,
        machines=fleet.machines,
        gpu=hardware.gpu,
        gbit=hardware.gbit,
        arch=settings.arch,
        precision=settings.precision,
        measured=measured,
        on_gpu=fleet.on_gpu,
    )
    found = estimate(scenario)
    needs_a_time_limit = fleet.scheduled and fleet.on_gpu
    if not (fleet.hardware or needs_a_time_limit or found.basis.kind == "measured"):
        return None
    seconds = dict(zip((epoch.number for epoch in epochs), found.epochs, strict=True))
    parts = [
        (f"{phase.size} px from epoch {phase.start}", sum(seconds[epoch.number] for epoch in group))
        for phase, group in groupby(epochs, key=lambda epoch: epoch.data)
    ]
    parts = [*billing.before, *parts, *billing.after] if billing else parts
    total, to_target = sum(part for _, part in parts), None
    on_imagenet = images > 0.99 * IMAGENET_TRAIN_IMAGES and data not in GENERATED_DATA
    if on_imagenet and _is_as_published(training) and (last := epoch_of_the_target(epochs)):
        to_target = total - sum(time for number, time in seconds.items() if number > last)
    hourly = billing.hourly_usd if billing else None
    return Forecast(
        parts, seconds, total, to_target, found.fastest, found.slowest, hourly, found.basis
    )


def _is_as_published(training: Training) -> bool:
    """True if the run is a published recipe, and stops at its target or at a lower one."""
    settings, schedule = training.settings, training.schedule
    if settings.no_early_stop or settings.epochs or settings.arch != "resnet50":
        return False
    if settings.lr or settings.batch_size or settings.pretrained or settings.target_top1:
        return False
    same_method = all(
        getattr(settings, name) == schedule.trainer.get(name, getattr(TrainConfig, name))
        for name in ("optimizer", "reduce")
    )
    return same_method and (settings.target_top5 or 0) <= (schedule.target_top5 or -1)
