"""The training pass of a torchvision ResNet, with fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad
from torchvision.models.resnet import Bottleneck

from training.kernels import blocks_of
from training.kernels.batch_norm import batch_norm, batch_norm_and_fork

FOLD_STEM = True
AS_PRODUCTS = False


class FusedResNet(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        pools = any(isinstance(each, nn.MaxPool2d) for each in (model.relu, model.maxpool))
        x, shortcut = batch_norm_and_fork(_stem(model.conv1, images), model.bn1, pool=pools)
        for block in blocks_of(model):
            x, shortcut = _block(block, x, shortcut)
        logits: Tensor = model.fc(model.avgpool(x).flatten(1))
        return logits


def _block(block: Any, x: Tensor, shortcut: Tensor) -> tuple[Tensor, Tensor]:
    if block.downsample:
        shortcut = batch_norm(block.downsample[:-1](shortcut), block.downsample[-1], relu=False)
    x = batch_norm(_conv(block.conv1, x), block.bn1, relu=True)
    if not isinstance(block, Bottleneck):
        return batch_norm_and_fork(block.conv2(x), block.bn2, shortcut)
    x = batch_norm(block.conv2(x), block.bn2, relu=True)
    return batch_norm_and_fork(_conv(block.conv3, x), block.bn3, shortcut)


def _conv(conv: Any, x: Tensor) -> Tensor:
    if AS_PRODUCTS and conv.kernel_size == (1, 1):
        return linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1)).permute(0, 3, 1, 2)
    return conv(x)  # type: ignore[no-any-return]


def _stem(conv: Any, images: Tensor) -> Tensor:
    """Tensor cores idle on three channels, so a 7 x 7 stem runs as a 4 x 4 one on folded pixels."""
    is_usual = isinstance(conv, nn.Conv2d) and (conv.kernel_size, conv.stride) == ((7, 7), (2, 2))
    if not (FOLD_STEM and is_usual) or images.shape[2] % 2 or images.shape[3] % 2:
        return conv(images)  # type: ignore[no-any-return]
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else images.dtype
    return conv2d(_fold(images.to(dtype), 4, 2), _fold(conv.weight, 1, 0), conv.bias)


def _fold(tensor: Tensor, before: int, after: int) -> Tensor:
    """Pads with zeros, and then makes one pixel of 16 channels from each 2 x 2 square."""
    padded = pad(tensor.permute(0, 2, 3, 1), (0, 1, before, after, before, after))
    count, height, width, _ = padded.shape
    squares = padded.view(count, height // 2, 2, width // 2, 8).transpose(2, 3)
    return squares.flatten(3).permute(0, 3, 1, 2)
