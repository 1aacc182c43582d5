"""Compares the fused kernels with torch's operations in fp64, and prints the largest errors.

Run as a program with TRITON_INTERPRET=1 it needs no GPU, but then it cannot show a race.
"""

import copy
import json

import torch
from torch import nn
from torch.nn.functional import max_pool2d
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from training.kernels.resnet import FusedResNet, batch_norm, batch_norm_and_fork

CASES = ("plain", "relu", "fork", "residual", "pool")


def largest_error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(((a.double() - b).norm() / b.double().norm()).item() for a, b in pairs)


def norm_error(case, shape, device, dtype):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(shape[1], device=device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x, residual = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
    x += 30 * (dtype == torch.float32)  # a mean at which plain sums of squares would cancel

    def fused(norm, x, residual):
        if case in ("plain", "relu"):
            return [batch_norm(x, norm, case == "relu")]
        return batch_norm_and_fork(
            x, norm, residual if case == "residual" else None, case == "pool"
        )

    def stock(norm, x, residual):
        y = norm(x) + (residual if case == "residual" else 0)
        y = y if case == "plain" else y.relu()
        y = max_pool2d(y, 3, 2, 1) if case == "pool" else y
        return [y] if case in ("plain", "relu") else [y, y]

    def results(function, norm, *inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        outputs = function(norm, *inputs)
        torch.manual_seed(1)
        arriving = [torch.randn(y.shape, device=device).to(dtype).to(y.dtype) for y in outputs]
        torch.autograd.backward(outputs, arriving)
        gradients = [each.grad for each in (*inputs, *norm.parameters()) if each.grad is not None]
        return [outputs[0], *gradients, *norm.buffers()]

    expected = results(stock, copy.deepcopy(norm).double(), x.double(), residual.double())
    return largest_error(results(fused, norm, x, residual), expected)


def resnet_error(device):
    torch.manual_seed(0)
    model = ResNet(BasicBlock, [1, 1, 1, 1])
    model.inplanes = 64
    model.layer2 = model._make_layer(Bottleneck, 16, 2, stride=2)
    model.layer3 = model.layer4 = nn.Sequential()
    model.fc = nn.Linear(64, 5)
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(3, 3, 14, 18, device=device)

    def results(call, model, images):
        logits = call(images)
        return [logits, *torch.autograd.grad(logits.square().sum(), model.parameters())]

    exact = copy.deepcopy(model).double()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = results(FusedResNet(model), model, images)
    return largest_error(found, results(exact, exact, images.double()))


if __name__ == "__main__":
    errors = {
        f"{case} {shape}": norm_error(case, shape, "cpu", torch.float32)
        for case in CASES
        for shape in ((3, 24, 5, 6), (2, 256, 7, 5))
    }
    print(json.dumps(errors | {"resnet": resnet_error("cpu")}))
