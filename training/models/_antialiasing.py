"""Two ways to smooth an image before a ResNet drops pixels from it."""

from typing import Any

import torch
from torch import nn

_LEAST_CHANNELS = 16  # leaves out the stem


def add_blurpool(model: nn.Module) -> None:
    """Puts a 3 x 3 blur before each strided convolution."""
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


def pool_shortcuts(resnet: Any) -> None:
    """Averages the four pixels of which a strided 1 x 1 convolution would drop three.

    From He et al., "Bag of Tricks for Image Classification" (2019).
    """
    for block in (resnet.layer2[0], resnet.layer3[0], resnet.layer4[0]):
        conv, norm = block.downsample
        conv.stride = (1, 1)
        pool = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
        block.downsample = nn.Sequential(pool, conv, norm)
