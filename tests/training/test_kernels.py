"""The fused kernels: in Triton's interpreter, and on a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from imagenet18.recipe.settings import TrainConfig
from tests.support.cli import ROOT
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.kernels import can_fuse
from training.models import build_model

pytest.importorskip("triton")


@pytest.mark.slow
def test_in_the_interpreter_they_equal_torchs_operations():
    argv = [sys.executable, "-m", "tests.support.kernels"]
    printed = subprocess.check_output(argv, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"})
    errors = json.loads(printed)
    assert len(errors) == 11
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=1e-4)


def test_only_a_training_resnet_of_torchvisions_blocks_is_fused():
    device = choose_device("cpu", 0)
    model = build_model("resnet10t", 3)
    assert not can_fuse(model, device)
    device.has_triton = True
    assert can_fuse(model, device)
    assert not can_fuse(build_model("squeezenet1_1", 3), device)
    assert not can_fuse(model.eval(), device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 64, 57, 56), (37, 1024, 7, 5)], ids=str)
def test_on_a_gpu_they_equal_torchs_operations(shape):
    from tests.support.kernels import CASES, norm_error, resnet_error

    errors = {case: norm_error(case, shape, "cuda", torch.float16) for case in CASES}
    assert errors == pytest.approx(dict.fromkeys(CASES, 0), abs=2e-3)
    assert resnet_error("cuda") < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["resnet50", "resnet10t"])
def test_the_check_keeps_sound_kernels_and_falls_back_from_a_wrong_one(arch, monkeypatch):
    from training.kernels import resnet

    monkeypatch.setattr("training.engine.graphs._time", lambda action, _: action() or 1)
    config = TrainConfig(precision="fp16", cuda_graphs=True)
    engine = Engine(build_model(arch, 10, init_bn0=True), config, World(choose_device("cuda", 0)))
    assert engine.capture_graph(32, 64).problems == {}

    sound = resnet.batch_norm
    monkeypatch.setattr(resnet, "batch_norm", lambda x, norm, relu: sound(x, norm, True))
    check = engine.capture_graph(32, 64)
    assert list(check.problems) == ["fused kernels"]
    assert not check.graphs.graphed_pass.fused
