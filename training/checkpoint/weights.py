"""Rebuilds a model from a checkpoint, an export or a bare state dict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import is_users
from training.models import build_model

_NAMELESS_FIX = (
    "give a checkpoint, an export with its .json beside it, "
    "or torchvision's weights for resnet18, resnet34, resnet50 or resnet101"
)


def load_model(
    saved: Mapping[str, Any], origin: str, named: str | None = None
) -> tuple[nn.Module, int]:
    """Returns the model and its number of classes.

    The user's code is imported only if they have `named` it, never because a file does.
    """
    weights = saved["model"]
    if "arch" in saved:
        arch, classes = saved["arch"], len(saved["classes"])
        if is_users(arch) and not is_users(arch := named or ""):
            problem = (
                f"{origin} names a model in code, {saved['arch']}, which is not imported unasked"
            )
            raise UsageError(
                problem, "if you trust that code, give --code DIR --arch MODULE:FUNCTION"
            )
    else:
        arch, classes = _guess_resnet(weights, origin), len(weights["fc.weight"])
    model = build_model(arch, classes, blurpool=saved.get("blurpool", False))
    load_weights(model, weights, origin, arch)
    return model, classes


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str, arch: str) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UsageError(f"{origin} does not fit {arch}: {detail}") from error


def _guess_resnet(weights: Mapping[str, Tensor], origin: str) -> str:
    if "fc.weight" not in weights or "conv1.weight" not in weights:
        raise UsageError(f"{origin} does not name its model, and is not a ResNet", _NAMELESS_FIX)
    if "layer1.0.conv3.weight" in weights:
        return "resnet101" if "layer3.6.conv1.weight" in weights else "resnet50"
    return "resnet34" if "layer3.2.conv1.weight" in weights else "resnet18"
