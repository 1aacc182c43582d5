"""Small models, and a CPU that replays a function in the way that a CUDA graph does."""

import time

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from imagenet18.recipe.settings import TrainConfig
from training.devices import choose_device
from training.devices.base import Device
from training.distributed.world import World
from training.engine.engine import Engine


def small_model(dropout=0.0):
    """It has wide and tall matrices, two of one shape, a batch norm and biases."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3),
        nn.ReLU(),
        nn.Conv2d(6, 10, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(10, 5),
    )
    return model.to(memory_format=torch.channels_last)


def small_engine(world=None, dropout=0.0, **settings):
    world = world or World(choose_device("cpu", 0))
    return Engine(small_model(dropout), TrainConfig(**{"precision": "fp32"} | settings), world, 9)


def batch(seed, device="cpu"):
    random = torch.Generator().manual_seed(seed)
    images = torch.randn(8, 9, 9, 3, generator=random).permute(0, 3, 1, 2)
    return images.to(device), torch.randint(5, (8,), generator=random).to(device)


def take_step(engine, images, labels, lr=0.01, passes=1):
    engine.begin_step(lr)
    for number, part in enumerate(torch.arange(len(labels)).tensor_split(passes), 1):
        engine.forward_backward(
            images[part], labels[part], len(part) / len(labels), number == passes
        )
    return engine.end_step()


def adasum(gradients):
    """Merges the gradients themselves, in pairs. With equal counts, this is the paper's formula."""
    if len(gradients) == 1:
        return gradients[0]
    half = 2 ** (len(gradients) - 1).bit_length() // 2
    a, b, share = adasum(gradients[:half]), adasum(gradients[half:]), half / len(gradients)
    if not (a.any() and b.any()):
        return a + b
    return (1 - share * (a @ b) / (a @ a)) * a + (1 - (1 - share) * (a @ b) / (b @ b)) * b


def flat_weights(engine):
    return torch.cat([parameter.detach().flatten() for parameter in engine.model.parameters()])


def flat_state(engine):
    """Copies every tensor that a checkpoint would hold, under one name each."""

    def walk(prefix, value):
        if isinstance(value, dict):
            return {k: v for key in value for k, v in walk(f"{prefix}/{key}", value[key]).items()}
        return {prefix: value.clone()} if isinstance(value, torch.Tensor) else {}

    return walk("", engine.state(resumable=True))


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same memory and with the same numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a host sync"
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self, skip=None):
        for op, args, kwargs, result in self.calls:
            if op.overloadpacket is skip:
                continue
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


class ReplayingDevice(Device):
    """A CPU that captures graphs. `fault` names what it gets wrong."""

    can_capture = True

    def __init__(self, fault=None):
        super().__init__(torch.device("cpu"))
        self.fault = fault
        self.replays = 0  # of passes
        self._replayed = False

    def capture(self, function):
        if self.fault == "fails":
            raise RuntimeError("operation not permitted when stream is capturing")
        with Recording() as recording:
            outputs = function()
        added = [
            args for op, args, *_ in recording.calls if op is torch.ops.aten._foreach_add_.List
        ]

        def replay_pass():
            self.replays += 1
            self._replayed = True
            if self.fault != "stale":
                recording.replay()
            if self.fault == "one gradient":
                added[-1][0][-1].mul_(1.1)
            if self.fault == "zero gradient":
                added[-1][0][0].zero_()
            return outputs

        def replay_stage():
            recording.replay(torch.ops.aten._foreach_mul_ if self.fault == "update" else None)

        return replay_pass if outputs else replay_stage

    def synchronize(self):
        """Makes one kind of pass plainly the slower, however busy the machine is."""
        if self._replayed == (self.fault == "slow"):
            time.sleep(0.1)
        self._replayed = False
