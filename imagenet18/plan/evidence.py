"""Says what stands behind a schedule's accuracy, and where a launch departs from it."""

from imagenet18.plan.fleet import DataSize, Fleet
from imagenet18.plan.training import Training
from imagenet18.recipe.catalog import tuned_settings
from imagenet18.recipe.record_runs import PUBLISHED, Evidence
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES
from imagenet18.recipe.settings import TrainConfig, flag_of

IMAGENET = DataSize(IMAGENET_TRAIN_IMAGES, IMAGENET_VAL_IMAGES, 1000)
# The settings that change what is learned, and not only how fast.
_RECIPE = """
    arch pretrained optimizer reduce epochs start_epoch short_epoch lr batch_size size
    init_bn0 blurpool momentum nesterov weight_decay no_bn_wd clip_grad ema
    no_crop no_flip mixup cutmix label_smoothing
"""


def evidence(fleet: Fleet, training: Training, data: str) -> Evidence:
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
            return f"a change of {flag_of(name)}"
    return None


def could_be_imagenet(fleet: Fleet, data: str) -> bool:
    """Allows for a few damaged files having been left out."""
    size = fleet.data_size or IMAGENET
    share = size.train_images / IMAGENET_TRAIN_IMAGES
    return data != "synthetic" and 0.99 <= share <= 1 and size.classes in (None, IMAGENET.classes)
