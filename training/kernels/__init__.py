"""Fused GPU kernels."""

from torch import nn

from training.devices.base import Device


def can_fuse(model: nn.Module, device: Device) -> bool:
    return False
