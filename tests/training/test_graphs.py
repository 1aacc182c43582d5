"""The CUDA graph's check. On a CPU, a device that replays a function stands in for the graph."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from imagenet18.recipe.settings import OPTIMIZERS
from tests.support.cli import read_events
from tests.support.engines import (
    ReplayingDevice,
    batch,
    flat_state,
    flat_weights,
    small_engine,
    take_step,
)
from tests.support.trainer import assert_identical, train_here, weights
from training.devices import choose_device
from training.distributed.world import World

# Each epoch ends in a short batch, which no graph takes.
PHASES = "[{ep: 0, sz: 17, bs: 16}, {ep: 1, sz: 20, bs: 16}, {ep: [0, 2], lr: 0.01}]"
FLAGS = ["--phases", PHASES, "--arch", "shufflenet_v2_x0_5", "--micro-batch", 8, "--mixup", 1]


def train_on(device, data, logdir, *flags):
    with patch("training.build.choose_device", lambda *_: device):
        train_here(data, *FLAGS, "--logdir", logdir, *flags)
    return weights(logdir / "final.pt")


@pytest.fixture(scope="module")
def eager(tmp_path_factory, colours):
    return train_on(choose_device("cpu", 0), colours, tmp_path_factory.mktemp("eager"))


def test_a_sound_graph_is_used_in_each_phase_and_changes_no_result(tmp_path, colours, eager):
    device = ReplayingDevice()
    assert_close(train_on(device, colours, tmp_path, "--cuda-graphs"), eager)
    graphs = [(e["size"], e["batch"], e["used"]) for e in read_events(tmp_path, "graph")]
    assert graphs == [(17, 8, True), (20, 8, True)]
    assert device.replays == 2 * (6 + 4)  # for each phase, the check's and two steps of two passes


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fails", "it failed with RuntimeError: operation not permitted"),
        ("stale", "gradients differ"),
        ("one gradient", "differ from an eager step's, in 1 of"),
        ("update", "its updates differ"),
        ("slow", "it is slower"),
    ],
)
def test_a_bad_graph_falls_back_with_a_warning(tmp_path, colours, eager, fault, cause):
    assert_close(train_on(ReplayingDevice(fault), colours, tmp_path, "--cuda-graphs"), eager)
    assert [event["used"] for event in read_events(tmp_path, "graph")] == [False, False]
    assert sum(cause in event["message"] for event in read_events(tmp_path, "warning")) == 2


def test_on_a_cpu_the_flag_is_noted_and_ignored(tmp_path, colours, eager):
    assert_identical(eager, train_on(choose_device("cpu", 0), colours, tmp_path, "--cuda-graphs"))
    assert "need a GPU" in read_events(tmp_path, "note")[0]["message"]


@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", False), *(pytest.param("cuda", on, marks=pytest.mark.gpu) for on in (False, True))],
)
def test_the_check_leaves_the_training_state_untouched(device, compiled):
    world = World(ReplayingDevice() if device == "cpu" else choose_device(device, 0))
    engine = small_engine(world, 0.5, precision="fp16", optimizer="muon", ema=0.9, compile=compiled)
    take_step(engine, *batch(0, device))
    before, scaler = flat_state(engine), engine.state(resumable=True)["scaler"]
    check = engine.capture_graph(8, 9)
    assert check.graph_seconds, check.problems  # on a shared GPU it may be the slower
    assert_identical(before, flat_state(engine))
    assert engine.state(resumable=True)["scaler"] == scaler
    assert not engine.gradients.flat.any()

    take_step(engine, *batch(1, device))
    assert not torch.equal(before["/model/0.weight"], flat_state(engine)["/model/0.weight"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "nesterov"])
def test_graphed_steps_follow_the_rate_and_momentum_and_skip_an_overflow(name, device, monkeypatch):
    def trained(graphed):
        processor = ReplayingDevice() if device == "cpu" else choose_device(device, 0)
        method = {"nesterov": True} if name == "nesterov" else {"optimizer": name}
        settings = {"precision": "fp16", "ema": 0.9, "clip_grad": 1, "weight_decay": 0.1}
        engine = small_engine(World(processor), cuda_graphs=graphed, **method, **settings)
        processor.autocast = lambda precision: nullcontext()  # a loss scale, without fp16's noise
        assert not graphed or engine.capture_graph(8, 9).graphs
        skipped = []
        for number, momentum in enumerate([0.9, 0.9, 0.8, 0.7, 0.9]):
            engine.begin_step(0.001 * (1 + number), momentum)
            engine.forward_backward(*batch(number, device), 1e38 if number == 1 else 1, True)
            skipped.append(engine.end_step()[0].item())
        assert skipped == [0, 1, 0, 0, 0]
        return flat_weights(engine)

    monkeypatch.setattr("training.engine.graphs._time", lambda action, _: action() or 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(trained(True), trained(False), atol=1e-6 if device == "cpu" else 1e-4, rtol=0)


def test_a_wrong_gradient_behind_a_zeroed_scale_is_caught():
    engine = small_engine(World(ReplayingDevice("zero gradient")))
    torch.nn.init.zeros_(engine.model[1].weight)
    before = flat_state(engine)
    assert "in 1 of" in engine.capture_graph(8, 9).problems["a CUDA graph"]
    assert_identical(before, flat_state(engine))


@pytest.mark.gpu
@pytest.mark.parametrize("only_in_capture", [False, True])
def test_after_a_real_capture_fails_training_and_the_next_capture_work(only_in_capture):
    def sync(_module, _inputs, output):
        if torch.cuda.is_current_stream_capturing() or not only_in_capture:
            output.sum().item()

    engine = small_engine(World(choose_device("cuda", 0)), 0.5)
    hook = engine.model.register_forward_hook(sync)
    assert "it failed" in engine.capture_graph(8, 9).problems["a CUDA graph"]
    hook.remove()
    engine.begin_step(0.01)
    assert engine.forward_backward(*batch(0, "cuda"), weight=1, reduce=True).isfinite().all()
    engine.end_step()
    check = engine.capture_graph(8, 9)
    assert check.graph_seconds, check.problems
