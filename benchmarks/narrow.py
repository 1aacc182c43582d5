"""ResNet-50 and resnet50h at half of their widths, which a CPU can train in minutes."""

from torch import nn

from training.models import build_model


def resnet50(classes):
    return halved(build_model("resnet50", classes, init_bn0=True))


def resnet50h(classes):
    return halved(build_model("resnet50h", classes, init_bn0=True))


def halved(model):
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d):
            inputs = module.in_channels // (1 if module is first else 2)
            geometry = module.kernel_size, module.stride, module.padding
            half = nn.Conv2d(inputs, module.out_channels // 2, *geometry, bias=False)
            nn.init.kaiming_normal_(half.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.BatchNorm2d):
            half = nn.BatchNorm2d(module.num_features // 2)
            nn.init.constant_(half.weight, module.weight[0].item())  # it may be zeroed
        elif isinstance(module, nn.Linear):
            half = nn.Linear(module.in_features // 2, module.out_features)
            nn.init.normal_(half.weight, std=0.01)
        else:
            continue
        model.set_submodule(name, half)
    return model
