"""What keeps a speed schedule's GPUs busy: full batches, one validation, and early compiling."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch import nn

from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.settings import combine
from tests.support.cli import ROOT, read_events
from tests.support.datasets import SMALL_ARCH, write_files
from tests.support.engines import ReplayingDevice, batch, small_model
from tests.support.trainer import assert_identical, train_here, weights
from training.__main__ import _share_compile_cache
from training.args import parse_args
from training.data import sampler
from training.distributed.gradients import backward
from training.distributed.world import World
from training.engine.compiling import compile_call
from training.engine.engine import Engine

PHASES = "[{ep: 0, sz: 17, bs: 16}, {ep: 2, sz: 20, bs: 16}, {ep: [0, 3], lr: 0.01}]"
FLAGS = ["--phases", PHASES, "--arch", SMALL_ARCH]
MODEL = """
from torch import nn

def build(classes):
    return nn.Sequential(nn.Conv2d(3, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
TRAIN_AND_COUNT = """
import json, sys
from torch._dynamo.utils import counters
from tests.support.trainer import train_here

train_here(*sys.argv[1:])
print(json.dumps(counters["aot_autograd"] | counters["inductor"]))
"""


def train_on(device, data, logdir, *flags, **options):
    with patch("training.build.choose_device", lambda *_: device):
        train_here(data, *FLAGS, "--logdir", logdir, *flags, **options)


@pytest.mark.parametrize("name", ["fast", "sprint"])
def test_it_validates_once_unless_the_users_target_may_come_sooner(name):
    def val_every(**flags):
        return combine(load_schedule(name).trainer, flags, on_gpu=True).val_every

    assert [val_every(), val_every(target_top5=93)] == [0, 0]
    assert [val_every(target_top5=80), val_every(target_top1=70)] == [1, 1]


def test_every_pass_is_a_replay_and_only_the_ends_of_phases_are_saved(tmp_path, colours):
    device = ReplayingDevice()
    with patch("training.checkpoint.files.write_checkpoint") as write:
        train_on(device, colours, tmp_path, "--cuda-graphs", "--fill-last-batch", "--val-every", 0)
    checks, steps = 2 * 6, 3 * 3  # 36 images fill two batches and a quarter
    assert device.replays == checks + steps
    assert [event["images_seen"] for event in read_events(tmp_path, "epoch")] == [steps * 16]
    assert [call.args[0]["position"]["epoch"] for call in write.call_args_list] == [2, 3, 3]


def test_each_shape_is_tried_while_the_data_arrives_and_training_is_the_same(tmp_path, colours):
    def trained(name, waits):
        device, shapes = ReplayingDevice(), []
        device.is_gpu = True
        real = Engine.capture_graph

        def capture(engine, *shape):
            shapes.append(shape)
            return real(engine, *shape)

        with patch.object(Engine, "capture_graph", capture):
            options = {"is_waiting": lambda: len(shapes) < waits}
            train_on(
                device, colours, tmp_path / name, "--cuda-graphs", "--precision=fp32", **options
            )
        return shapes, weights(tmp_path / name / "final.pt")

    shapes, plain = trained("plain", waits=0)
    with_warm_up, warmed = trained("warmed", waits=2)
    assert with_warm_up == 2 * shapes == 2 * [(16, 17), (16, 20)]
    assert_identical(plain, warmed)


@pytest.mark.parametrize(("room", "workers"), [(1 << 40, 23), (16 << 30, 12), (0, 1)])
def test_a_p5s_cores_all_load_as_far_as_shared_memory_allows(monkeypatch, room, workers):
    device = ReplayingDevice()
    device.is_gpu, device.cores = True, 192
    monkeypatch.setattr(sampler.loader, "shared_room", lambda: room)
    assert sampler._default_workers(World(device, 0, 8, 8), 256 * 224**2 * 3) == workers


def test_a_bucket_is_reported_before_backward_reaches_the_earlier_layers():
    model, seen = small_model(), []
    unused = nn.Parameter(torch.ones(1))
    groups = [[*model[11].parameters()], [*model[7].parameters(), unused], [model[0].weight]]

    def note(number):
        seen.append((number, model[0].weight.grad is not None))

    backward(model(batch(0)[0]).sum(), groups, note)
    assert seen == [(0, False), (1, True), (2, True)]


@pytest.mark.parametrize(("visible", "mine"), [(None, "2,3,0,1"), ("7,5,GPU-a,1", "GPU-a,1,7,5")])
def test_a_rank_that_compiles_calls_its_own_gpu_the_first(monkeypatch, visible, mine):
    place = {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}
    monkeypatch.setattr(
        os, "environ", place | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    )
    _share_compile_cache(parse_args(["demo"], 4))
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
    _share_compile_cache(parse_args(["demo", "--compile"], 4))
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["IMAGENET18_GPU_INDEX"]) == (mine, "0")


@pytest.mark.slow
def test_between_machines_a_compiled_backward_also_ends_bucket_by_bucket():
    model, seen = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 600)), []
    groups = [[*layer.parameters()] for layer in reversed(model)]
    model[0].weight.register_hook(lambda _: seen.append("first layer"))
    loss = compile_call(split=True)(model, torch.ones(2, 8)).sum()
    assert "Compiled" in type(loss.grad_fn.next_functions[0][0]).__name__
    backward(loss, groups, seen.append)
    assert seen.index(0) < seen.index("first layer")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_rank_finds_every_shape_that_another_process_compiled(tmp_path, colours, device):
    write_files(tmp_path, {"own.py": MODEL})
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path), *sys.path])
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": paths}

    def python(*argv):
        return subprocess.check_output([sys.executable, *map(str, argv)], cwd=ROOT, env=env)

    model = {"arch": "own:build", "classes": 3, "blurpool": False, "precision": "fp32"}
    rest = {"device": device, "split": False, "threads": 1, "shapes": [[16, 17], [16, 20]]}
    python("-m", "training.tools", "precompile", json.dumps(model | rest))
    flags = ["--phases", PHASES, "--arch", "own:build", "--precision", "fp32", "--compile"]
    script = TRAIN_AND_COUNT.replace("1:])", f"1:], device={device!r})")
    printed = python("-c", script, colours, *flags, "--logdir", tmp_path)
    counts = json.loads(printed.splitlines()[-1])
    assert counts["autograd_cache_hit"] == 2
    assert not [name for name in counts if "cache_miss" in name and "async" not in name]
