import json
import subprocess
import sys

import pytest

from imagenet18.recipe.settings import OPTIMIZERS
from tests.support.cli import ROOT


@pytest.mark.slow
def test_no_step_waits_for_the_gpu_and_each_planted_fault_is_found():
    argv = [sys.executable, "-m", "tests.support.fake_cuda"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["planted"] == {fault: [fault] for fault in found["planted"]}
    assert len(found["planted"]) == 3
    for name in (*OPTIMIZERS, "adasum"):
        stages = found["methods"][name]
        assert stages["step"] == []
        assert stages["save"] == ["item"]  # whether the weights are finite
        assert "CPU tensor in a collective" not in stages["validation"]
