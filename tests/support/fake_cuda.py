"""Runs the trainer's CUDA path on fake CUDA tensors, and prints what would block or crash a GPU.

Fake tensors have a device and a shape, and no data. Streams, events, pinning, graphs and autograd's
engine need a driver and have stand-ins. So this says nothing of stream order, cuDNN, NCCL or graph
capture. Fake tensors leave CUDA half set up, so it runs in a process of its own.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from itertools import pairwise
from unittest.mock import MagicMock, patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from imagenet18.formats.states import HeartbeatWriter
from imagenet18.recipe.settings import OPTIMIZERS, combine
from training.args import parse_args
from training.build import build_trainer
from training.data.datasets import open_for_training
from training.data.sampler import load_batches, plan_epochs
from training.devices.base import map_tensors
from training.devices.cuda import CudaDevice
from training.distributed.world import World
from training.engine.engine import Engine
from training.optimizers.kfac import Kfac
from training.run import Run

aten = torch.ops.aten
HOOKED = []  # the activations that have a hook, until the backward pass
GPU = torch.device("cuda", 0)
STEPS = 4
PHASES = "[{ep: 0, sz: 8, bs: 4}, {ep: [0, 1], lr: 0.1}]"
EVERYTHING = "--ema 0.9 --mixup 1 --cutmix 1 --clip-grad 1 --micro-batch 2 --compress fp16-residual"


class Watch(TorchDispatchMode):
    """Notes each host sync under the stage that it came in."""

    def __init__(self):
        super().__init__()
        self.stage = "set-up"
        self.found = defaultdict(list)
        self.counts = defaultdict(int)  # of operations that give the GPU work

    def note(self, what):
        self.found[self.stage].append(what)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_gpu = any(getattr(arg, "is_cuda", False) for arg in tree_leaves(args))
        on_gpu |= kwargs.get("device") == GPU
        self.counts[self.stage] += on_gpu and not op.is_view and op.namespace == "aten"
        if op is aten._local_scalar_dense.default:
            if args[0].is_cuda:
                self.note("item")
            # Zero keeps steps going, with no flag to stop. One makes a checkpoint's weights finite.
            return float(self.stage != "step") if args[0].is_floating_point() else 1
        if op.overloadpacket in (aten._fused_sgd_, aten._fused_adamw_):  # no fake kernels
            assert all(tensor.is_cuda for tensors in args for tensor in tensors)
            return None
        if op is aten.copy_.default:
            self.copying(args[1].device, args[0].device, args[2:] == (True,))
        if op is aten._to_copy.default:
            target = kwargs.get("device", args[0].device)
            self.copying(args[0].device, target, kwargs.get("non_blocking"))
        return op(*args, **kwargs)

    def capture(self, function):
        """Runs it once, as a real capture does. A replay is then one operation."""
        stage, self.stage = self.stage, "capture"
        outputs = function()
        self.stage = stage

        def replay():
            self.counts[self.stage] += 1
            return outputs

        return replay

    def copying(self, source, target, non_blocking):
        if source.type != target.type and not non_blocking:
            self.note("blocking copy")

    def collective(self, *arguments, **_):
        tensors = [tensor for tensor in arguments if isinstance(tensor, torch.Tensor)]
        self.counts["collectives"] += 1
        self.counts[self.stage] += 1
        if not all(tensor.is_cuda for tensor in tensors):
            self.note("CPU tensor in a collective")
        future = torch.futures.Future()
        future.set_result(None)
        return MagicMock(get_future=lambda: future)


def deep_model(arch, classes, *_):
    """It has as many tensors as ResNet-50, in matrices of several shapes."""
    widths = [3, *(4 + number % 7 for number in range(53))]
    body = [
        layer
        for inputs, outputs in pairwise(widths)
        for layer in (
            nn.Conv2d(inputs, outputs, 1, bias=False, device=GPU),
            nn.BatchNorm2d(outputs, device=GPU),
        )
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes, device=GPU)
    return nn.Sequential(*body, *head)


def small_model(arch, classes, *_):
    body = [nn.Conv2d(3, 4, 3, device=GPU), nn.BatchNorm2d(4, device=GPU), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(4, classes, device=GPU))


def register_hook(tensor, hook, real=torch.Tensor.register_hook):
    return real(tensor, hook) if tensor.is_leaf else HOOKED.append((tensor, hook))


def backward(loss):
    """Gives each parameter that the loss depends on a gradient, and calls every tensor's hooks."""
    while HOOKED:
        output, hook = HOOKED.pop()
        hook(torch.zeros_like(output))
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        if (parameter := getattr(node, "variable", None)) is not None:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.add_(1)
            for hook in (parameter._post_accumulate_grad_hooks or {}).values():
                hook(parameter)


def stand_ins(watch, written, model):
    def unpinned(create):
        return lambda *arguments, pin_memory=False, **options: create(*arguments, **options)

    def write_checkpoint(content, folder, names):
        map_tensors(lambda tensor: written.append(tensor.device.type), content)

    def refresh(optimizer, real=Kfac._refresh):
        """torch's eigendecomposition waits for the GPU by itself."""
        stage, watch.stage = watch.stage, "refresh"
        real(optimizer)
        watch.stage = stage

    event = MagicMock(elapsed_time=lambda later: 1.0)
    replaced = {
        "torch.cuda.set_device": MagicMock(),
        "torch.cuda.Stream": MagicMock(),
        "torch.cuda.current_stream": MagicMock(),
        "torch.cuda.stream": lambda stream: nullcontext(),
        "torch.cuda.Event": lambda **_: event,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.manual_seed": MagicMock(),
        "torch.accelerator.current_accelerator": lambda *_, **__: None,
        "torch.empty": unpinned(torch.empty),
        "torch.empty_like": unpinned(torch.empty_like),
        "torch.Tensor.backward": backward,
        "torch.Tensor.register_hook": register_hook,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.Tensor.record_stream": MagicMock(),
        "torch.nn.Module.to": lambda module, target: module,
        "torch.distributed.all_reduce": watch.collective,
        "torch.distributed.all_gather": watch.collective,
        "torch.distributed.all_to_all_single": watch.collective,
        "torch.distributed.reduce_scatter": watch.collective,
        "torch.distributed.new_subgroups_by_enumeration": MagicMock(),
        "training.devices.cuda.Future": lambda devices: torch.futures.Future(),
        "training.optimizers.kfac.Kfac._refresh": refresh,
        "training.build.build_model": model,
        "torch.distributed.broadcast": watch.collective,
        "training.devices.cuda.find_spec": lambda name: None,
        "training.devices.cuda.CudaDevice.capture": watch.capture,
        "training.devices.cuda.CudaDevice.synchronize": MagicMock(),
        # These compare values, which fake tensors lack.
        "training.engine.graphs._require": MagicMock(),
        "training.engine.graphs._time": lambda action, world: 1,
        "training.distributed.world.World.all_gather_text": lambda world, text: [text],
        # In this thread, since a dispatch mode sees no other.
        "training.checkpoint.files.BackgroundWriter.start": lambda writer, write: write(),
        "training.checkpoint.files.write_checkpoint": write_checkpoint,
        "training.checkpoint.files.write_tensors": MagicMock(),
    }
    return [patch(name, value) for name, value in replaced.items()]


def run(flags, plant=nullcontext, model=small_model):
    """Returns the faults of each stage, having trained, validated and saved; and a step's cost."""
    watch, written = Watch(), []
    patches = stand_ins(watch, written, model)
    for each in patches:
        each.start()
    with tempfile.TemporaryDirectory() as logdir, FakeTensorMode(allow_non_fake_inputs=True), watch:
        argv = [
            "demo",
            "--phases",
            PHASES,
            "--logdir",
            logdir,
            "-j",
            "0",
            "--checkpoint-every",
            "0",
        ]
        args = parse_args([*argv, "--short-epoch", *flags], 2)
        config = combine({}, args.flags, on_gpu=True)
        world = World(CudaDevice(GPU), size=2, distributed=True)
        dataset = open_for_training(args.data, args.epochs)
        trainer = build_trainer(args, config, dataset, world, lambda: False, HeartbeatWriter())
        (plan,) = plan_epochs(args.epochs, 0, dataset, config, world)
        plan = replace(plan, starts=plan.starts[:STEPS], validation=plan.validation[:1])
        batches = load_batches([plan], dataset, config, world)
        trainer.capture_graph(plan)
        with plant():
            watch.stage = "step"
            assert trainer.train(plan, batches)
        watch.stage = "validation"
        Run(trainer, args, dataset).validate(plan, batches)
        watch.stage = "save"
        trainer.checkpointer.save(trainer.state, plan.eval_config, ["last.pt"])
    for each in patches:
        each.stop()
    assert min(watch.counts[key] for key in ("step", "validation", "save", "collectives")) > 4
    assert set(written) == {"cpu"}
    found = {
        stage: sorted(set(watch.found[stage]))
        for stage in ("capture", "step", "validation", "save")
    }
    return found | {"operations": watch.counts["step"] / STEPS}


def in_each_step(fault):
    real = Engine.end_step

    def step(engine, *arguments):
        fault(scaling := real(engine, *arguments))
        return scaling

    return lambda: patch.object(Engine, "end_step", step)


PLANTED = {
    "item": in_each_step(lambda tensor: tensor[0].item()),
    "blocking copy": in_each_step(lambda tensor: tensor.cpu()),
    "CPU tensor in a collective": in_each_step(
        lambda _: torch.distributed.all_reduce(torch.ones(1))
    ),
}

if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        everything = EVERYTHING.split()
        found = {name: run([*everything, "--optimizer", name]) for name in OPTIMIZERS}
        found["adasum"] = run([*everything, "--reduce", "adasum", "--compress", "fp16"])
        planted = {name: run(everything, plant)["step"] for name, plant in PLANTED.items()}
        graphed = {
            name: run(["--cuda-graphs", "--nesterov", "--optimizer", name], model=deep_model)
            for name in ("sgd", "muon")
        }
        eager = run([], model=deep_model)
    print(json.dumps({"methods": found, "planted": planted, "graphed": graphed, "eager": eager}))
