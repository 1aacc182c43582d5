"""Runs the trainer's CUDA path on fake CUDA tensors, and prints what would block or crash a GPU.

Fake tensors have a device and a shape, and no data. Streams, events, pinning, DDP and autograd's
engine need a driver and have stand-ins. So this says nothing of stream order, cuDNN, NCCL or graph
capture. Fake tensors leave CUDA half set up, so it runs in a process of its own.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from unittest.mock import MagicMock, patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from imagenet18.formats.heartbeat import HeartbeatWriter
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

aten = torch.ops.aten
HOOKED = []  # the activations that have a hook, until the backward pass
GPU = torch.device("cuda", 0)
PHASES = "[{ep: 0, sz: 8, bs: 4}, {ep: [0, 1], lr: 0.1}]"
EVERYTHING = "--ema 0.9 --mixup 1 --cutmix 1 --clip-grad 1 --micro-batch 2 --compress fp16-residual"


class Watch(TorchDispatchMode):
    """Notes each host sync under the stage that it came in."""

    def __init__(self):
        super().__init__()
        self.stage = "set-up"
        self.found = defaultdict(list)
        self.counts = defaultdict(int)

    def note(self, what):
        self.found[self.stage].append(what)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.counts[self.stage] += any(getattr(arg, "is_cuda", False) for arg in args)
        if op is aten._local_scalar_dense.default:
            if args[0].is_cuda:
                self.note("item")
            # Zero keeps steps going, with no flag to stop. One makes a checkpoint's weights finite.
            return float(self.stage != "step") if args[0].is_floating_point() else 1
        if op is aten._fused_sgd_.default:  # it has no kernel for fake tensors
            assert all(tensor.is_cuda for tensors in args for tensor in tensors)
            return None
        if op is aten.copy_.default:
            self.copying(args[1].device, args[0].device, args[2:] == (True,))
        if op is aten._to_copy.default:
            target = kwargs.get("device", args[0].device)
            self.copying(args[0].device, target, kwargs.get("non_blocking"))
        return op(*args, **kwargs)

    def copying(self, source, target, non_blocking):
        if source.type != target.type and not non_blocking:
            self.note("blocking copy")

    def collective(self, *arguments, **_):
        tensors = [tensor for tensor in arguments if isinstance(tensor, torch.Tensor)]
        self.counts["collectives"] += 1
        if not all(tensor.is_cuda for tensor in tensors):
            self.note("CPU tensor in a collective")
        future = torch.futures.Future()
        future.set_result(None)
        return MagicMock(get_future=lambda: future)


class Unreplicated:
    """Stands in for DDP, whose constructor fails on fake tensors, and calls the real reducer."""

    def __init__(self, model, reducer, on_reduced):
        self.reducer = reducer

    def forward(self, function, reduce):
        if reduce:
            self.reducer.reduce(torch.zeros(8, device=GPU), 0, [3, 5]).wait()
        return function()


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
            parameter.grad = torch.zeros_like(parameter)
            for hook in (parameter._backward_hooks or {}).values():
                hook(parameter.grad)


def stand_ins(watch, written):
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
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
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
        "training.build.build_model": small_model,
        "training.engine.engine.DataParallel": Unreplicated,
        # In this thread, since a dispatch mode sees no other.
        "training.checkpoint.files.BackgroundWriter.start": lambda writer, write: write(),
        "training.checkpoint.files.write_checkpoint": write_checkpoint,
        "training.checkpoint.files.write_tensors": MagicMock(),
    }
    return [patch(name, value) for name, value in replaced.items()]


def run(flags, plant=nullcontext):
    """Returns the faults of each stage, having trained, validated and saved."""
    watch, written = Watch(), []
    patches = stand_ins(watch, written)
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
        args = parse_args([*argv, "--short-epoch", *EVERYTHING.split(), *flags], 2)
        config = combine({}, args.flags, on_gpu=True)
        world = World(CudaDevice(GPU), size=2, distributed=True)
        dataset = open_for_training(args.data, args.epochs)
        trainer = build_trainer(args, config, dataset, world, lambda: False, HeartbeatWriter())
        (plan,) = plan_epochs(args.epochs, 0, dataset, config, world)
        plan = replace(plan, starts=plan.starts[:4], validation=plan.validation[:1])
        batches = load_batches([plan], dataset, config, world)
        with plant():
            watch.stage = "step"
            assert trainer.train(plan, batches)
        watch.stage = "validation"
        trainer.validate(plan, batches)
        watch.stage = "save"
        trainer.checkpointer.save(trainer.state, plan.eval_config, ["last.pt"])
    for each in patches:
        each.stop()
    assert min(watch.counts[key] for key in ("step", "validation", "save", "collectives")) > 4
    assert set(written) == {"cpu"}
    return {stage: sorted(set(watch.found[stage])) for stage in ("step", "validation", "save")}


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
        found = {name: run(["--optimizer", name]) for name in OPTIMIZERS}
        found["adasum"] = run(["--reduce", "adasum", "--compress", "fp16"])
        planted = {name: run([], plant)["step"] for name, plant in PLANTED.items()}
    print(json.dumps({"methods": found, "planted": planted}))
