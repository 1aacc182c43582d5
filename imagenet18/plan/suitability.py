"""Warns of a schedule that does not suit the size of the dataset."""

from imagenet18.plan.training import Training
from imagenet18.recipe.catalog import QUICK, QUICK_IMAGES, is_for_imagenet
from imagenet18.recipe.epochs import few_steps_warning
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES

_FINE_TUNE = "`-- --pretrained timm/resnet18.a1_in1k`"


def schedule_warnings(training: Training, images: int | None) -> list[str]:
    settings, name = training.settings, training.schedule.name
    if not images or settings.bench or settings.evaluate:
        return []
    fewest, most = QUICK_IMAGES
    if is_for_imagenet(name) and images <= most:
        batch = max(epoch.global_batch for epoch in training.epochs)
        instead = (
            "Leave out --schedule, which then is `finetune`."
            if settings.pretrained
            else f"Train from scratch with `--schedule {QUICK}`, or fine-tune with {_FINE_TUNE}."
        )
        return [
            f"Schedule {name} does not suit {images:,} images: it is a recipe for ImageNet's "
            f"{IMAGENET_TRAIN_IMAGES:,}, in batches of up to {batch:,}. {instead}"
        ]
    warnings = []
    if name == QUICK and not (fewest <= images <= most or settings.pretrained):
        instead = f"Fine-tuning will do better: {_FINE_TUNE}." if images < fewest else ""
        warnings.append(
            f"Schedule {QUICK} was made for {fewest:,} to {most:,} images, and this data has "
            f"{images:,}. {instead}".rstrip()
        )
    return [*warnings, *filter(None, [few_steps_warning(images, training.epochs)])]
