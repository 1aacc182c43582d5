"""Average-pooled shortcuts, from He et al., "Bag of Tricks for Image Classification" (2019)."""

from typing import Any

from torch import nn


def pool_shortcuts(resnet: Any) -> None:
    """A strided 1 x 1 convolution would drop three pixels of four, so this averages them first."""
    for block in (resnet.layer2[0], resnet.layer3[0], resnet.layer4[0]):
        conv, norm = block.downsample
        conv.stride = (1, 1)
        pool = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
        block.downsample = nn.Sequential(pool, conv, norm)
