"""Checks that a model exists and takes a run's image sizes."""

from typing import Any

import torch
from torch import nn

from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import is_users
from imagenet18.recipe.schedule import MIN_BATCH, DataPhase
from training.models import MissingPackageError, build_model


def check_model(arch: str, phases: list[dict[str, Any]], partial: bool = False) -> dict[str, Any]:
    """Tries each of `phases`, a DataPhase as a dictionary.

    With `partial`, a package that the user's code needs and this computer lacks is only named.
    """
    try:
        model = build_model(arch, classes=2)
    except MissingPackageError as error:
        if partial:
            return {"lacking": error.package}
        raise
    # On the meta device a forward pass checks shapes and computes nothing. The user's own model
    # may need real values.
    model = model if is_users(arch) else model.to("meta")
    for phase in (DataPhase(**phase) for phase in phases):
        side = phase.val_size or phase.size
        shapes = [(phase.size, phase.size, True), (side, side + 8 * phase.rect_val, False)]
        for height, width, training in shapes:
            if problem := shape_problem(model.train(training), height, width):
                raise UsageError(
                    f"{arch} cannot take the {height} x {width} px images of epoch "
                    f"{phase.start}: {problem}",
                    "add the trainer flag --size with a size that it takes",
                )
    return {}


@torch.no_grad()
def shape_problem(model: nn.Module, height: int, width: int) -> str:
    """Returns why the model cannot take images of this shape, or "" if it can."""
    images = next(model.parameters()).new_zeros(MIN_BATCH, 3, height, width)
    try:
        logits = model(images)
    except NotImplementedError:  # an operator with no meta kernel says nothing of sizes
        return ""
    except (RuntimeError, AssertionError, ValueError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    if not isinstance(logits, torch.Tensor):
        raise UsageError("the model returns more than logits", "choose another model")
    return ""
