"""BlurPool: a 3 x 3 blur before each strided convolution, against aliasing."""

from typing import Any

import torch
from torch import nn

_LEAST_CHANNELS = 16  # leaves out the stem


def add_blurpool(model: nn.Module) -> None:
    taps = torch.tensor([0.25, 0.5, 0.25])
    for conv in model.modules():
        if (
            isinstance(conv, nn.Conv2d)
            and conv.stride[0] > 1
            and conv.in_channels >= _LEAST_CHANNELS
        ):
            kernel = taps.outer(taps).repeat(conv.in_channels, 1, 1, 1)
            # Not persistent, so that the state dict keeps torchvision's keys.
            conv.register_buffer("blur", kernel, persistent=False)
            conv.register_forward_pre_hook(_blur)


def _blur(conv: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return nn.functional.conv2d(inputs[0], conv.blur, padding=1, groups=conv.in_channels)
