"""Builds a model by name: a file of this package, `timm:NAME`, the user's, or torchvision's.

To add a model, add NAME.py here with a function `build(classes) -> nn.Module`.
"""

import importlib
import inspect
from difflib import get_close_matches

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import TIMM_PREFIX, is_users
from training.errors import needing
from training.models._antialiasing import add_blurpool

# Left alone, these two return auxiliary logits in training, and warn about their initialisation.
_PLAIN_OUTPUT = {"aux_logits": False, "init_weights": True}
_TORCHVISION_OPTIONS = {"googlenet": _PLAIN_OUTPUT, "inception_v3": _PLAIN_OUTPUT}


class MissingPackageError(UsageError):
    package: str


def build_model(
    arch: str, classes: int, init_bn0: bool = False, blurpool: bool = False
) -> nn.Module:
    """Returns a model with random weights, in channels-last layout."""
    model = create_model(arch, classes)
    if init_bn0:
        _zero_residual_branches(model)
    if blurpool:
        add_blurpool(model)
    converted: nn.Module = model.to(memory_format=torch.channels_last)
    return converted


def create_model(arch: str, classes: int) -> nn.Module:
    model: nn.Module
    if arch in bundle.module_names("models"):
        model = importlib.import_module(f"{__name__}.{arch}").build(classes)
    elif arch.startswith(TIMM_PREFIX):
        model = _from_timm(arch.removeprefix(TIMM_PREFIX), classes)
    elif is_users(arch):
        model = _from_users_code(arch, classes)
    elif arch in torchvision.models.list_models(torchvision.models):
        options = _TORCHVISION_OPTIONS.get(arch, {})
        model = torchvision.models.get_model(arch, num_classes=classes, **options)
    else:
        raise UsageError(f"torchvision {torchvision.__version__} has no classifier {arch!r}")
    return model


def _from_users_code(arch: str, classes: int) -> nn.Module:
    name, _, attribute = arch.partition(":")
    try:
        build = getattr(importlib.import_module(name), attribute)
        by_keyword = "num_classes" in inspect.signature(build).parameters
        model = build(num_classes=classes) if by_keyword else build(classes)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"--arch {arch}: there is no module {name}", "check --code") from error
        missing = MissingPackageError(f"{arch} needs {error.name}", "install it, or add --pip")
        missing.package = str(error.name)
        raise missing from error
    except Exception as error:
        fix = "the function is called with the number of classes, and returns an nn.Module"
        raise UsageError(f"--arch {arch}: {type(error).__name__}: {error}", fix) from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{arch} returned {type(model).__name__}", "return an nn.Module")
    return model


def _from_timm(name: str, classes: int) -> nn.Module:
    with needing("timm"):
        import timm

    if not timm.is_model(name):
        near = get_close_matches(name, timm.list_models(), n=1)
        fix = f"did you mean {near[0]!r}?" if near else "timm.list_models() names them all"
        raise UsageError(f"timm has no model {name!r}", fix)
    base, _, tag = name.partition(".")
    if tag and name not in timm.list_pretrained(base):
        raise UsageError(f"timm's {base} has no tag {tag!r}", f"use {TIMM_PREFIX}{base}")
    return timm.create_model(name, num_classes=classes)


def _zero_residual_branches(resnet: torchvision.models.ResNet) -> None:
    """Zeroes each block's last batch-norm scale, and draws the head with std 0.01."""
    for block in resnet.modules():
        if isinstance(block, BasicBlock | Bottleneck):
            nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
    nn.init.normal_(resnet.fc.weight, std=0.01)
