"""The flat buffer against the release that kept its gradients in DDP."""

import subprocess
import sys

import pytest
import torch

from tests.support.cli import ROOT
from tests.support.release import check_out
from tests.support.trainer import assert_identical, weights

WITH_DDP = "902c1a1"
STEPS = """
import sys, torch
from tests.support import engines
from training.distributed.world import World

found = {}
methods = {"sgd": {}, "nesterov": {"nesterov": True}, "muon": {"optimizer": "muon"}}
for name, settings in methods.items():
    for graphed in (False, True):
        world = World(engines.ReplayingDevice())
        engine = engines.small_engine(world, cuda_graphs=graphed, weight_decay=0.1, **settings)
        if graphed:
            engine.capture_graph(8, 9)
        for number in range(6):
            engine.begin_step(0.002 * (1 + number), 0.95 - 0.02 * number)
            for last in (False, True):
                engine.forward_backward(*engines.batch(2 * number + last), 0.5, last)
            engine.end_step()
        found[name, graphed] = engines.flat_weights(engine)
torch.save(found, sys.argv[1])
"""
RANKS = """
import sys
from tests.support.resume_ranks import PHASES, SMALL_ARCH, attempt

data, out, *places = sys.argv[1:]
for folder, place in (each.split("=") for each in places):
    argv = [data, "--phases", PHASES, "--arch", SMALL_ARCH, "-j", "0", "--device", "cpu"]
    argv += ["--logdir", f"{out}/{folder}", "--auto-resume", "--compress", "fp16-residual"]
    assert attempt(argv, place) in (0, 130)
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_ddp(tmp_path_factory):
    if not check_out(folder := tmp_path_factory.mktemp("with-ddp"), WITH_DDP):
        pytest.skip(f"needs commit {WITH_DDP} in this checkout's history")
    return folder


def run(code, script, *arguments):
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=code, check=True)


def test_eager_and_graphed_steps_give_its_fp32_weights(with_ddp, tmp_path):
    run(with_ddp, STEPS, tmp_path / "theirs.pt")
    run(ROOT, STEPS, tmp_path / "ours.pt")
    ours, theirs = (torch.load(tmp_path / name) for name in ("ours.pt", "theirs.pt"))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_its_three_ranks_resume_to_its_own_bits_with_their_residuals(with_ddp, tmp_path, colours):
    run(with_ddp, RANKS, colours, tmp_path, "unbroken=unbroken-0", "stopped=stop-1")
    run(ROOT, RANKS, colours, tmp_path, "stopped=unbroken-0")
    assert_identical(*(weights(tmp_path / name / "final.pt") for name in ("unbroken", "stopped")))
