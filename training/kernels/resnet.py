"""The training pass of a torchvision ResNet, with fused kernels."""

from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from training.kernels import blocks_of
from training.kernels.batch_norm import batch_norm, batch_norm_and_fork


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
