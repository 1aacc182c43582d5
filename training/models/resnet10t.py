"""ResNet-10 with a stem of three 3 x 3 convolutions and average-pooled shortcuts.

Both changes are from He et al., "Bag of Tricks for Image Classification" (2019). The weights have
the names and shapes of timm's `resnet10t`, so an export loads there.
"""

from itertools import pairwise

from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from training.models._antialiasing import pool_shortcuts

_STEM_CHANNELS = (3, 24, 32, 64)


def build(classes: int) -> nn.Module:
    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=classes)
    stem: list[nn.Module] = []
    for inputs, outputs in pairwise(_STEM_CHANNELS):
        conv = nn.Conv2d(inputs, outputs, 3, stride=1 if stem else 2, padding=1, bias=False)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        stem += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    model.conv1 = nn.Sequential(*stem[:-2])  # ResNet has the last batch norm and ReLU already
    # Max pooling and ReLU commute, and after the pooling the ReLU has a quarter of the pixels.
    model.relu, model.maxpool = model.maxpool, model.relu
    pool_shortcuts(model)
    built: nn.Module = model
    return built
