"""Estimates a fleet's paid time outside training, from earlier fleets of its type if any."""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.stages import TimedStage
from imagenet18.paths import GENERATED_DATA
from imagenet18.plan.fleet import DataSize
from imagenet18.providers.aws.config import AwsOptions, ResolvedAwsConfig
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES

# Assumptions, for a type that has not been timed.
_BOOT_SECONDS, _SET_UP_SECONDS, _TEARDOWN_SECONDS = 240, 60, 60
_COPY_GB_PER_SECOND, _FIRST_PHASE_GB_OF_IMAGENET = 0.4, 15
_FLEETS = 5  # the newest ones count
_LEAST_GB = 1  # a smaller copy shows the latency, and not the speed


class Overheads(NamedTuple):
    boot: float  # with set-up
    data: float  # what set-up does not hide of the first copy
    teardown: float
    timed_fleets: int


def estimate(
    options: AwsOptions,
    resolved: ResolvedAwsConfig,
    earlier: Iterable[Attempt],
    size: DataSize | None,
) -> Overheads:
    same = [each for each in earlier if each.instance_type == resolved.instance.name]
    timed = [each for each in same if {TimedStage.BOOT, TimedStage.SET_UP} <= each.stages.keys()][
        -_FLEETS:
    ]

    def typical(stage: TimedStage, assumed: float) -> float:
        return median([each.stages[stage] for each in timed if stage in each.stages] or [assumed])

    speeds = [
        gb / seconds
        for each in timed
        if (gb := each.first_phase_gb or 0) >= _LEAST_GB
        and (seconds := each.stages.get(TimedStage.DATA_COPY))
    ]
    share = (size.train_images if size else IMAGENET_TRAIN_IMAGES) / IMAGENET_TRAIN_IMAGES
    gb = resolved.first_phase_gb or share * _FIRST_PHASE_GB_OF_IMAGENET
    is_there = options.on or options.data in GENERATED_DATA
    copy = 0 if is_there else gb / median(speeds or [_COPY_GB_PER_SECOND])
    set_up = typical(TimedStage.SET_UP, _SET_UP_SECONDS)
    boot = 0 if options.on else typical(TimedStage.BOOT, _BOOT_SECONDS)
    teardown = typical(TimedStage.UPLOAD, _TEARDOWN_SECONDS)
    return Overheads(boot + set_up, max(0, copy - set_up), teardown, len(timed))
