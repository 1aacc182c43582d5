"""The training pass of a torchvision ResNet, with fused kernels.

Each batch norm is fused with the ReLU, the residual sum or the max pooling that follows it. A GPU's
time here goes on moving activations, and these move about half of the bytes that torch's do.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from training.kernels import blocks_of
from training.kernels import norm_kernels as kernels

# A tile's values and its most channels, and the programs that share a sum: about four for each of
# an H100's multiprocessors. No GPU has tuned them.
_TILE = 4096
_MOST_COLUMNS = 128
_WARPS = 8
_SUMMING_PROGRAMS = 512
_FINISHING_COLUMNS = 8


class FusedResNet(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        pools = any(isinstance(each, nn.MaxPool2d) for each in (model.relu, model.maxpool))
        x, shortcut = batch_norm_and_fork(model.conv1(images), model.bn1, pool=pools)
        for block in blocks_of(model):
            x, shortcut = _block(block, x, shortcut)
        logits: Tensor = model.fc(model.avgpool(x).flatten(1))
        return logits


def _block(block: Any, x: Tensor, shortcut: Tensor) -> tuple[Tensor, Tensor]:
    if block.downsample:
        shortcut = batch_norm(block.downsample[:-1](shortcut), block.downsample[-1], relu=False)
    x = batch_norm(block.conv1(x), block.bn1, relu=True)
    if not isinstance(block, Bottleneck):
        return batch_norm_and_fork(block.conv2(x), block.bn2, shortcut)
    x = batch_norm(block.conv2(x), block.bn2, relu=True)
    return batch_norm_and_fork(block.conv3(x), block.bn3, shortcut)


def batch_norm(x: Tensor, norm: nn.BatchNorm2d, relu: bool) -> Tensor:
    y: Tensor = _BatchNorm.apply(x, norm.weight, norm.bias, None, norm, relu, False)[0]
    return y


def batch_norm_and_fork(
    x: Tensor, norm: nn.BatchNorm2d, residual: Tensor | None = None, pool: bool = False
) -> tuple[Tensor, Tensor]:
    """Applies batch norm, the sum, a ReLU and the pooling. Returns the result for two readers.

    Each name gets a gradient of its own, so that no kernel is needed just to add the two.
    """
    return _BatchNorm.apply(x, norm.weight, norm.bias, residual, norm, True, pool)  # type: ignore[no-any-return]


class _Tiling:
    """How the kernels cut up a channels-last tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.channels = tensor.shape[1]
        self.pixels = tensor.numel() // self.channels
        columns = math.gcd(self.channels, _MOST_COLUMNS)
        across, down = self.channels // columns, math.ceil(self.pixels / (_TILE // columns))
        self.programs = min(down, max(1, _SUMMING_PROGRAMS // across))
        self.every_tile = (across * down,)
        self.summing = (across * self.programs,)
        self.finishing = (self.channels // _FINISHING_COLUMNS,)
        self.tile = {"ROWS": _TILE // columns, "COLUMNS": columns, "num_warps": _WARPS}
        self.finish = {"PROGRAMS": _SUMMING_PROGRAMS, "COLUMNS": _FINISHING_COLUMNS}


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        norm: nn.BatchNorm2d,
        relu: bool,
        pool: bool,
    ) -> tuple[Tensor, Tensor]:
        x = _channels_last(x)
        stats = _statistics(x, weight, bias, norm)
        bits = winners = None
        if pool:
            y, winners = _apply_and_pool(x, stats)
        else:
            y, bits = _apply(x, stats, residual, relu)
        context.save_for_backward(x, stats, bits, winners)
        context.set_materialize_grads(False)
        context.relu = relu
        return y, y.detach()

    @staticmethod
    def backward(context: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        x, stats, bits, winners = context.saved_tensors
        dy, *others = (_channels_last(each) for each in arriving if each is not None)
        other_dy = others[0] if others else None
        cut = _Tiling(x)
        size = cut.pixels, cut.channels
        # Where the gradient takes several reads to find, it is stored for the second kernel.
        is_stored = bool(others) or bits is not None or winners is not None
        dz = torch.empty_like(x) if is_stored else None
        sums = stats.new_empty(cut.programs, 2, cut.channels)
        kernels.bn_gradient_sums[cut.summing](
            x, stats, dy, other_dy, bits, winners, dz, sums, *size, *x.shape[2:], cut.programs,
            context.relu, **cut.tile,
        )  # fmt: skip
        dweight, dbias = stats.new_empty(cut.channels), stats.new_empty(cut.channels)
        kernels.bn_parameter_gradients[cut.finishing](
            sums, stats, dweight, dbias, cut.channels, cut.programs, **cut.finish
        )
        dx = torch.empty_like(x)
        gradient, relu = (dz, False) if is_stored else (dy, context.relu)
        kernels.bn_input_gradient[cut.every_tile](
            x, stats, gradient, dweight, dbias, dx, *size, relu, **cut.tile
        )
        return dx, dweight, dbias, None if bits is None else dz, None, None, None


def _statistics(x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Returns the batch's statistics, and updates the running ones."""
    cut = _Tiling(x)
    size = cut.pixels, cut.channels, cut.programs
    sums = weight.new_empty(cut.programs, 2, cut.channels)
    kernels.bn_sums[cut.summing](x, sums, *size, **cut.tile)
    stats = weight.new_empty(4, cut.channels)
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    kernels.bn_stats[cut.finishing](
        x, sums, stats, weight, bias, *running, norm.momentum, norm.eps, *size, **cut.finish
    )
    return stats


def _apply(
    x: Tensor, stats: Tensor, residual: Tensor | None, relu: bool
) -> tuple[Tensor, Tensor | None]:
    cut = _Tiling(x)
    y, bits = torch.empty_like(x), None
    if residual is not None:
        residual = _channels_last(residual)
        bits = x.new_empty(x.numel() // 8, dtype=torch.uint8)
    kernels.bn_apply[cut.every_tile](
        x, stats, residual, y, bits, cut.pixels, cut.channels, relu, **cut.tile
    )
    return y, bits


def _apply_and_pool(x: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    images, channels, height, width = x.shape
    y = x.new_empty(images, (height + 1) // 2, (width + 1) // 2, channels).permute(0, 3, 1, 2)
    winners = torch.empty_like(y, dtype=torch.uint8)
    cut = _Tiling(y)
    kernels.bn_apply_and_pool[cut.every_tile](
        x, stats, y, winners, cut.pixels, channels, height, width, **cut.tile
    )
    return y, winners


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
