"""What pretrained weights decide about a run's settings."""

from collections.abc import Mapping
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import FINETUNE
from imagenet18.recipe.schedule import Schedule
from imagenet18.recipe.settings import TrainConfig

# `finetune` was tuned on timm's resnet18.a1_in1k. AdamW's steps do not shrink with the weights, so
# smaller weights need a lower learning rate to change by the same share.
_TUNED_RMS = 0.25
_WITHOUT_BN = 0.2  # transformers and ConvNeXts are usually fine-tuned at far lower rates
_LEAST_SHARE = 0.01


def with_weights(
    flags: dict[str, Any], about: Mapping[str, Any], schedule: Schedule
) -> dict[str, Any]:
    """Adds to the flags what `about` says of the weights. `finetune` is also fitted to them."""
    theirs = {key: about[key] for key in ("arch", "blurpool")}
    theirs |= {key: tuple(about[key]) for key in ("mean", "std")}
    if schedule.name != FINETUNE:
        return theirs | flags
    if about["fixed_size"] or about["size"] != schedule.data[-1].size:
        theirs["size"] = about["size"]
    if "lr" not in flags:
        share = min(1, about["rms"] / _TUNED_RMS) * (1 if about["batch_norm"] else _WITHOUT_BN)
        theirs["backbone_lr_factor"] = max(_LEAST_SHARE, float(f"{share:.1g}"))
    return theirs | flags


def check_frozen(config: TrainConfig) -> None:
    if config.freeze_epochs and not (config.pretrained or config.resume or config.bench):
        raise UsageError(
            "the first epochs train only the head, and the rest of the model would be random",
            "add the trainer flag --pretrained NAME|FILE, or --freeze-epochs 0",
        )
