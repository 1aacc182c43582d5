"""torchvision's ResNets, initialised and regularised as the recipe defines."""

from collections.abc import Mapping
from typing import Any

import torch
import torchvision
from torch import nn

from imagenet18.errors import UsageError
from imagenet18.recipe.settings import ARCHITECTURES


def build_model(
    arch: str, classes: int, init_bn0: bool = False, blurpool: bool = False
) -> nn.Module:
    model = torchvision.models.get_model(arch, num_classes=classes, zero_init_residual=init_bn0)
    if init_bn0:
        nn.init.normal_(model.fc.weight, std=0.01)
    for conv in model.modules() if blurpool else ():
        if isinstance(conv, nn.Conv2d) and conv.stride[0] > 1 and conv.in_channels >= 16:
            taps = torch.tensor([0.25, 0.5, 0.25])
            kernel = taps.outer(taps).repeat(conv.in_channels, 1, 1, 1)
            conv.register_buffer("blur", kernel, persistent=False)  # no name that torchvision lacks
            conv.register_forward_pre_hook(_blur)
    converted: nn.Module = model.to(memory_format=torch.channels_last)
    return converted


def parameter_groups(model: nn.Module, no_bn_wd: bool) -> list[dict[str, Any]]:
    """`no_bn_wd` spares exactly the batch-norm scales and shifts. The head's bias still decays."""
    if not no_bn_wd:
        return [{"params": list(model.parameters())}]
    norms = [p for m in model.modules() if isinstance(m, nn.BatchNorm2d) for p in m.parameters()]
    spared = set(norms)
    others = [parameter for parameter in model.parameters() if parameter not in spared]
    return [{"params": norms, "weight_decay": 0.0}, {"params": others}]


def model_from_weights(
    weights: Mapping[str, torch.Tensor], origin: str, blurpool: bool = False
) -> nn.Module:
    """Tells the architecture and the class count from the weights themselves."""
    fix = f"give weights with torchvision's names, for one of: {', '.join(ARCHITECTURES)}"
    if "fc.weight" not in weights:
        raise UsageError(f"{origin} has no fc.weight, so it is not a ResNet classifier", fix)
    if "layer1.0.conv3.weight" in weights:
        arch = "resnet101" if "layer3.6.conv1.weight" in weights else "resnet50"
    else:
        arch = "resnet34" if "layer3.2.conv1.weight" in weights else "resnet18"
    model = build_model(arch, len(weights["fc.weight"]), blurpool=blurpool)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UsageError(f"{origin} does not fit {arch}: {detail}", fix) from error
    return model


def score(logits: torch.Tensor, labels: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    """A batch's summed loss, top-1 hits and top-5 hits, left on the device."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return torch.stack([loss.double() * len(labels), hits[:, 0].sum(), hits.sum()])


def _blur(conv: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return nn.functional.conv2d(inputs[0], conv.blur, padding=1, groups=conv.in_channels)
