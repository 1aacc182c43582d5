"""The trainer goes on from a release's checkpoint to the weights that the release reached."""

import os
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from tests.release import net
from tests.support import engines
from tests.support.cli import ROOT, read_events
from tests.support.release import RELEASES, assert_as_released, unpack
from tests.support.trainer import train_here, weights
from training.distributed.world import World

PHASES = """
- {ep: 0, sz: 12, bs: 2}
- {ep: 1, bs: 3, keep_dl: true}
- {ep: 2, sz: 16, bs: 2, rect_val: true}
- {ep: [0, 3], lr: [0.01, 0.03]}
"""
THREE_RANKS = """
import sys
from tests.support.resume_ranks import attempt

sys.exit(attempt(sys.argv[1:], "unbroken-0"))
"""


def test_the_first_releases_checkpoint_resumes_in_mid_epoch(tmp_path):
    unpack("mid-epoch", tmp_path, "845be47")
    stopped = torch.load(tmp_path / "stopped/last.pt")
    assert stopped["position"]["images_done"] == 9

    argv = [tmp_path / "images", "--schedule", tmp_path / "tiny.yaml", "--fp16", "--auto-resume"]
    # With torch's own fp16 kernels, as the release had: another order of summing changes last bits.
    with (
        patch("training.devices.base._HalfProducts", nullcontext),
        patch("torchvision.models.get_model", lambda _, num_classes: net.build(num_classes)),
    ):
        train_here(*argv, "--logdir", tmp_path / "stopped")
    theirs, ours = (torch.load(tmp_path / name) for name in ("unbroken.pt", "stopped/last.pt"))
    momentum = {name: state["momentum_buffer"] for name, state in ours["optimizer_state"].items()}
    assert_as_released(ours["model"], theirs["model"], tolerance=2e-3)
    assert_as_released(momentum, theirs["momentum"], tolerance=2e-2)
    assert ours["scaler"] == theirs["scaler"] != stopped["scaler"]
    assert ours["position"] | {"elapsed": 0} == theirs["position"] | {"elapsed": 0}


@pytest.mark.slow
def test_three_ranks_that_used_ddp_resume_with_their_residuals(tmp_path):
    unpack("pack", tmp_path)
    unpack("three-ranks", tmp_path)
    argv = [tmp_path / "pack", "--phases", PHASES, "--arch", "net:build", "--device", "cpu"]
    argv += ["--logdir", tmp_path / "stopped", "--auto-resume", "--compress", "fp16-residual"]
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{RELEASES}"}
    program = [sys.executable, "-c", THREE_RANKS]
    subprocess.run([*program, *argv, "--workers", "0"], cwd=ROOT, env=env, check=True)
    assert read_events(tmp_path / "stopped", "warning") == []
    assert_as_released(weights(tmp_path / "stopped/final.pt"), weights(tmp_path / "unbroken.pt"))


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("method", ["sgd", "nesterov", "muon"])
def test_steps_give_the_fp32_weights_that_they_gave_with_ddp(method, graphed):
    settings = {"sgd": {}, "nesterov": {"nesterov": True}, "muon": {"optimizer": "muon"}}[method]
    world = World(engines.ReplayingDevice())
    engine = engines.small_engine(world, cuda_graphs=graphed, weight_decay=0.1, **settings)
    if graphed:
        engine.capture_graph(8, 9)
    for number in range(6):
        engine.begin_step(0.002 * (1 + number), 0.95 - 0.02 * number)
        for last in (False, True):
            engine.forward_backward(*engines.batch(2 * number + last), 0.5, last)
        engine.end_step()
    theirs = torch.load(RELEASES / "902c1a1/steps.pt")[method, graphed]
    torch.testing.assert_close(engines.flat_weights(engine), theirs, atol=1e-6, rtol=0)
