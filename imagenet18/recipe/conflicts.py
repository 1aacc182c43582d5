"""Trainer settings that cannot work together."""

from typing import TYPE_CHECKING, Any

from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import MODEL_SETTINGS, honours

if TYPE_CHECKING:
    from imagenet18.recipe.settings import TrainConfig

KFAC_UPDATES_PER_REFRESH = 10  # of the factors, between two eigendecompositions


def unusable_settings(chosen: dict[str, Any], arch: str, optimizer: str) -> dict[str, str]:
    """Returns the settings that the model or the optimiser cannot honour, with the reasons."""
    unusable = {
        name: f"it is for {needs}, not for {arch}"
        for name, needs in MODEL_SETTINGS.items()
        if chosen.get(name) and not honours(arch, name)
    }
    if chosen.get("nesterov") and optimizer in ("adamw", "rmsprop"):
        unusable["nesterov"] = f"{optimizer} has no Nesterov momentum"
    if chosen.get("overlap_step") and optimizer not in ("sgd", "adamw", "rmsprop"):
        unusable["overlap_step"] = (
            f"only sgd, adamw and rmsprop can update one bucket at a time, and {optimizer} cannot"
        )
    if optimizer != "kfac":
        own = [name for name in chosen if name.startswith("kfac_")]
        unusable |= dict.fromkeys(own, f"it is for --optimizer kfac, not for {optimizer}")
    elif chosen.get("kfac_every", least := 2 * KFAC_UPDATES_PER_REFRESH) < least:
        why = f"with --kfac-every under {least}, every step updates the factors and runs eagerly"
        unusable |= {name: why for name in ("compile", "cuda_graphs") if chosen.get(name)}
    return unusable


def check_conflicts(settings: "TrainConfig") -> None:
    if settings.loss_scale and "fp16" not in f"{settings.precision} {settings.compress}":
        raise UsageError(f"--loss-scale does nothing in {settings.precision}", "add --fp16")
    if settings.nesterov and not settings.momentum:
        raise UsageError("--nesterov needs momentum", "raise --momentum")
    if settings.target_top1 and settings.target_top5:
        raise UsageError("--target-top1 and --target-top5 are both given", "keep one of them")
    if settings.evaluate and not settings.resume:
        raise UsageError("--evaluate has no weights to validate", "add --resume CHECKPOINT")
    if settings.sharpness and not settings.evaluate:
        raise UsageError(
            "--sharpness measures saved weights, and this run would train",
            "add --evaluate --resume CHECKPOINT; or afterwards, run `imagenet18 eval --sharpness`",
        )
    if settings.overlap_step:
        _check_overlap(settings)
    if settings.reduce == "adasum":
        _check_adasum(settings)


def check_sharpness_flags(given: dict[str, Any]) -> None:
    details = [name for name in given if name.startswith("sharpness_")]
    if details and not given.get("sharpness"):
        raise UsageError(f"--{details[0].replace('_', '-')} does nothing alone", "add --sharpness")


def _check_overlap(settings: "TrainConfig") -> None:
    if settings.scales_loss(machines=1):
        name, full = ("precision", "fp32") if settings.precision == "fp16" else ("compress", "none")
        raise UsageError(
            f"--overlap-step cannot be used with the loss scale that --{name} fp16 needs: it "
            "updates the first buckets before it can know whether a later one overflows",
            f"add --{name} bf16, or on a V100 or a T4 --{name} {full}; in a schedule, the key is "
            f"'{name}'. Or add --no-overlap-step",
        )
    if settings.clip_grad:
        raise UsageError(
            "--overlap-step cannot be used with --clip-grad: it updates the first buckets before "
            "it can know the norm of the whole gradient",
            "add --clip-grad 0, or --no-overlap-step",
        )


def _check_adasum(settings: "TrainConfig") -> None:
    if settings.striped:
        raise UsageError(
            "--reduce adasum cannot be striped: it sends to every machine, and uses no ring",
            "leave out --rings striped",
        )
    if settings.compress == "fp16-residual":
        raise UsageError(
            "--reduce adasum cannot be used with --compress fp16-residual: it weights each step's "
            "gradients anew, so a rounding error that is sent later does not cancel",
            "use --compress fp16",
        )
