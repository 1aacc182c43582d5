"""A run's time and price, from the command to teardown."""

from dataclasses import dataclass
from itertools import groupby

from imagenet18.plan.fleet import GENERATED_DATA, Fleet
from imagenet18.recipe.estimate import Speed, Workload, estimate
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, Settings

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
    settings: Settings,
    has_target: bool,
    measured: tuple[Speed, ...],
) -> Forecast | None:
    """None where neither the hardware nor an earlier run gives anything to go on."""
    instance = fleet.instance
    if not (instance or measured):
        return None
    images = fleet.train_images or (
        DEMO_TRAIN_IMAGES if fleet.data == "demo" else IMAGENET_TRAIN_IMAGES
    )
    if settings.short_epoch:
        images = min(images, SHORT_EPOCH_BATCHES * max(epoch.global_batch for epoch in epochs))
    gpu, gbit = (instance.gpu, instance.gbit) if instance else ("GPU", 25)
    found = estimate(
        Workload(
            epochs, images, fleet.machines, gpu, gbit, settings.arch, settings.precision, measured
        )
    )
    if not (instance or found.all_measured):
        return None
    seconds = dict(zip((epoch.number for epoch in epochs), found.epochs, strict=True))
    phases = [
        (f"{phase.size} px from epoch {phase.start}", sum(seconds[epoch.number] for epoch in group))
        for phase, group in groupby(epochs, key=lambda epoch: epoch.data)
    ]
    parts = phases
    if instance:
        first_gb = fleet.first_phase_gb or _FIRST_PHASE_GB_OF_IMAGENET * (
            fleet.data not in GENERATED_DATA
        )
        copying = first_gb / _COPY_GB_PER_SECOND
        parts = [
            ("boot", _BOOT_SECONDS),
            ("data", copying),
            *phases,
            ("teardown", _TEARDOWN_SECONDS),
        ]
    total = sum(part for _, part in parts)
    # Each published record passed its target in the first epoch at its last size.
    last_size = max(
        epoch.data.start for epoch in epochs if not epoch.data.keep_dl or epoch is epochs[0]
    )
    spared = sum(
        time for number, time in seconds.items() if number > max(last_size, epochs[0].number)
    )
    on_imagenet = images > 0.99 * IMAGENET_TRAIN_IMAGES and fleet.data not in GENERATED_DATA
    as_published = settings.arch == "resnet50" and not settings.epochs
    to_target = (
        total - spared if has_target and on_imagenet and last_size and as_published else None
    )
    return Forecast(
        parts,
        seconds,
        total,
        to_target,
        found.fastest,
        found.slowest,
        fleet.hourly_usd,
        found.basis,
    )
