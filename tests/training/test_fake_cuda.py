import json
import subprocess
import sys

import pytest

from imagenet18.recipe.settings import OPTIMIZERS
from tests.support.cli import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fake cuda")]


@pytest.fixture(scope="module")
def found():
    argv = [sys.executable, "-m", "tests.support.fake_cuda"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_the_host_issues_under_30_operations_in_a_graphed_step_on_one_machine(found, optimizer):
    """Each replay and each collective counts as one."""
    graphed = found["graphed"][optimizer]
    assert (graphed["capture"], graphed["step"]) == ([], [])
    assert graphed["operations"] < 30
    assert found["eager"]["operations"] > 300


def test_no_step_waits_for_the_gpu_and_each_planted_fault_is_found(found):
    assert found["planted"] == {fault: [fault] for fault in found["planted"]}
    assert len(found["planted"]) == 3
    for name in (*OPTIMIZERS, "adasum"):
        stages = found["methods"][name]
        assert stages["step"] == []
        assert stages["save"] == ["item"]  # whether the weights are finite
        assert "CPU tensor in a collective" not in stages["validation"]
