"""A hybrid of ResNet-34's first two stages and ResNet-50's last two, with pooled shortcuts.

ResNet-50 is bound by memory traffic on a GPU, and its first two stages write three quarters of the
activations with 6% of the weights. Basic blocks there halve the bytes.
"""

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from training.models._antialiasing import pool_shortcuts


def build(classes: int) -> nn.Module:
    model = ResNet(BasicBlock, [3, 4, 1, 1])
    model.inplanes = 128
    model.layer3 = model._make_layer(Bottleneck, 256, 6, stride=2)
    model.layer4 = model._make_layer(Bottleneck, 512, 3, stride=2)
    model.fc = nn.Linear(2048, classes)
    pool_shortcuts(model)
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    built: nn.Module = model
    return built
