"""A run's time and price, from the command to teardown."""

from dataclasses import dataclass
from itertools import groupby

from imagenet18.plan.fleet import GENERATED_DATA, Fleet
from imagenet18.recipe.estimate import Speed, Workload, epoch_of_the_target, estimate
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, TrainConfig

DEMO_TRAIN_IMAGES = 2560
# Assumptions, all four: no fleet was timed.
_BOOT_SECONDS = 300
_TEARDOWN_SECONDS = 60
_COPY_GB_PER_SECOND = 0.4
_FIRST_PHASE_GB_OF_IMAGENET = 15


@dataclass(frozen=True)
class Forecast:
    parts: list[tuple[str, float]]  # boot, data, each phase, teardown
    epochs: dict[int, float]
    seconds: float  # of the whole schedule
    seconds_to_target: float | None
    fastest: float  # multiples of either
    slowest: float
    hourly_usd: float | None
    basis: str

    @property
    def expected_seconds(self) -> float:
        return self.seconds_to_target or self.seconds

    def usd(self, seconds: float) -> float | None:
        return self.hourly_usd and self.hourly_usd * seconds / 3600


def forecast(
    fleet: Fleet,
    epochs: tuple[Epoch, ...],
    settings: TrainConfig,
    has_target: bool,
    measured: tuple[Speed, ...],
) -> Forecast | None:
    """None where neither the hardware nor an earlier run gives anything to go on."""
    instance = fleet.instance
    if not (instance or measured):
        return None
    images = _images_an_epoch(fleet, epochs, settings)
    work = Workload(
        epochs=epochs,
        images=images,
        machines=fleet.machines,
        gpu=instance.gpu if instance else "GPU",
        gbit=instance.gbit if instance else 25,
        arch=settings.arch,
        precision=settings.precision,
        measured=measured,
        on_gpu=fleet.on_gpu,
    )
    found = estimate(work)
    if not (instance or found.all_measured):
        return None

    seconds = dict(zip((epoch.number for epoch in epochs), found.epochs, strict=True))
    parts = [
        (f"{phase.size} px from epoch {phase.start}", sum(seconds[epoch.number] for epoch in group))
        for phase, group in groupby(epochs, key=lambda epoch: epoch.data)
    ]
    if instance:
        before = [("boot", _BOOT_SECONDS), ("data", _first_phase_gb(fleet) / _COPY_GB_PER_SECOND)]
        parts = [*before, *parts, ("teardown", _TEARDOWN_SECONDS)]
    total = sum(part for _, part in parts)

    on_imagenet = images > 0.99 * IMAGENET_TRAIN_IMAGES and fleet.data not in GENERATED_DATA
    as_published = on_imagenet and settings.arch == "resnet50" and not settings.epochs
    to_target = None
    if has_target and as_published and (last := epoch_of_the_target(epochs)):
        to_target = total - sum(time for number, time in seconds.items() if number > last)
    return Forecast(
        parts=parts,
        epochs=seconds,
        seconds=total,
        seconds_to_target=to_target,
        fastest=found.fastest,
        slowest=found.slowest,
        hourly_usd=fleet.hourly_usd,
        basis=found.basis,
    )


def _images_an_epoch(fleet: Fleet, epochs: tuple[Epoch, ...], settings: TrainConfig) -> int:
    assumed = DEMO_TRAIN_IMAGES if fleet.data == "demo" else IMAGENET_TRAIN_IMAGES
    images = fleet.train_images or assumed
    if settings.short_epoch:
        return min(images, SHORT_EPOCH_BATCHES * max(epoch.global_batch for epoch in epochs))
    return images


def _first_phase_gb(fleet: Fleet) -> float:
    if fleet.data in GENERATED_DATA:
        return 0
    return fleet.first_phase_gb or _FIRST_PHASE_GB_OF_IMAGENET
