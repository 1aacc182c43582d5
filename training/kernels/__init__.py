"""Triton kernels that a CUDA graph uses in place of torch's. This file imports no Triton."""

from typing import Any

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from training.devices.base import Device


def can_fuse(model: nn.Module, device: Device) -> bool:
    """True for a ResNet of torchvision's blocks, whose batch norms are training."""
    if not (device.has_triton and type(model) is ResNet and model.training):
        return False
    blocks = blocks_of(model)
    norms = [model.bn1, *(block.bn1 for block in blocks)]
    return all(type(block) in (BasicBlock, Bottleneck) for block in blocks) and all(
        type(norm) is nn.BatchNorm2d for norm in norms
    )


def blocks_of(resnet: Any) -> list[Any]:
    return [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]
