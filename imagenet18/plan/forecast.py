"""Predicts a run's time and price, from earlier runs, and says what stands behind its accuracy."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from imagenet18.declarations import flag
from imagenet18.formats.attempts import TimedStage
from imagenet18.formats.record import RunRecord, Speed
from imagenet18.formats.states import State
from imagenet18.plan.fleet import DataSize, Fleet, Hardware
from imagenet18.plan.training import Training
from imagenet18.recipe.catalog import PUBLISHED, Evidence, is_for_imagenet, tuned_settings
from imagenet18.recipe.estimate import UNKNOWN_GPU, Basis, Scenario, epoch_of_the_target, estimate
from imagenet18.recipe.schedule import (
    IMAGENET_TRAIN_IMAGES,
    IMAGENET_VAL_IMAGES,
    Epoch,
    validated_epochs,
)
from imagenet18.recipe.settings import SHORT_EPOCH_BATCHES, TrainConfig

IMAGENET = DataSize(IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES, 1000)
GENERATED_SIZES = {"demo": DataSize(2560, 500, 10), "synthetic": IMAGENET}

_USUAL_START_UP_SECONDS = 10
_LONGEST_SET_UP_SECONDS = 30  # more is an upload or an install, which the next run finds cached
# The settings that change what is learned, and not only how fast.
_RECIPE = """
    arch pretrained optimizer reduce epochs start_epoch short_epoch lr batch_size size
    init_bn0 blurpool momentum nesterov weight_decay no_bn_wd clip_grad ema
    no_crop no_flip mixup cutmix label_smoothing
"""


class Measured(NamedTuple):
    """What earlier runs measured, with one kind of hardware and one model."""

    speeds: tuple[Speed, ...] = ()  # the newest first, so that they win ties
    start_up_seconds: float = _USUAL_START_UP_SECONDS  # all of a run's time outside its epochs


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
    needs_a_time_limit = fleet.job_limit and fleet.on_gpu
    if not (fleet.hardware or needs_a_time_limit or found.basis.kind == "measured"):
        return None
    seconds = dict(zip((epoch.number for epoch in epochs), found.epochs, strict=True))
    seconds[epochs[0].number] *= 1 - max(0, epochs_done - epochs[0].number)
    parts = [
        (f"{phase.size} px from epoch {phase.start}", sum(seconds[epoch.number] for epoch in group))
        for phase, group in groupby(epochs, key=lambda epoch: epoch.data)
    ]
    if billing:
        parts = [*billing.before, *parts, *billing.after]
    else:
        parts = [("start-up", measured.start_up_seconds), *parts]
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


def hardware_key(fleet: Fleet, settings: TrainConfig) -> str:
    """Returns a key that runs of the same speed share."""
    key = f"{fleet.key} {settings.device} {settings.arch} {settings.precision}"
    return f"{key} kfac" if settings.optimizer == "kfac" else key


def read_history(records: Iterable[RunRecord]) -> dict[str, Measured]:
    """Returns the measurements by `hardware_key`. The records go oldest first."""
    history: dict[str, Measured] = {}
    for record in records:
        if record.speeds:
            earlier = history.get(record.hardware, Measured())
            history[record.hardware] = Measured(
                (*record.speeds, *earlier.speeds), _start_up(record) or earlier.start_up_seconds
            )
    return history


def _start_up(record: RunRecord) -> float | None:
    stages, hours = record.attempts[0].stages, record.progress.get("epoch", {}).get("hours")
    if record.attempt > 1 or record.state != State.SUCCEEDED or not hours:
        return None
    # A checkpoint from --resume brings its own hours along.
    if (idle := stages.get(TimedStage.WORKERS, 0) - 3600 * hours) <= 0:
        return None
    return float(idle + min(stages.get(TimedStage.SET_UP, 0), _LONGEST_SET_UP_SECONDS))


def evidence(fleet: Fleet, training: Training, data: str) -> Evidence:
    """Says what stands behind the schedule's accuracy, and where this launch departs from it."""
    schedule = training.schedule
    if not (published := PUBLISHED.get(schedule.name)):
        return Evidence("untested", "no published result stands behind this schedule")
    if change := departure(fleet, training, data):
        return Evidence("untested", f"the published result does not cover {change}")
    if published.kind == "record" and fleet.world != schedule.tuned_world:
        text = f"the record was set on {schedule.tuned_world} GPUs, not {fleet.world}"
        return Evidence("reconstructed", text)
    return published


def departure(fleet: Fleet, training: Training, data: str) -> str | None:
    """Names the first thing by which a run is not its schedule, as written, on ImageNet."""
    if not could_be_imagenet(fleet, data):
        return "data other than ImageNet"
    tuned = tuned_settings(training.schedule)
    for name in _RECIPE.split():
        if getattr(training.settings, name) != tuned.get(name, getattr(TrainConfig, name)):
            return f"a change of {flag(name)}"
    return None


def could_be_imagenet(fleet: Fleet, data: str) -> bool:
    """Allows for a few damaged files having been left out."""
    size = fleet.data_size or IMAGENET
    share = size.train_images / IMAGENET_TRAIN_IMAGES
    return data != "synthetic" and 0.99 <= share <= 1 and size.classes in (None, IMAGENET.classes)
