import sys

import pytest

from benchmarks.gpu_check import fit_batches
from tests.support.cli import ROOT, Cli


def test_batches_shrink_only_on_a_small_gpu():
    phases = [{"ep": 0, "bs": 256}, {"ep": [0, 1], "lr": 1}]
    assert fit_batches(phases, 85) == phases
    assert fit_batches(phases, 16) == [{"ep": 0, "bs": 96}, phases[1]]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_tiny_version_passes_on_a_cpu_and_writes_its_table(tmp_path):
    script = Cli(tmp_path, [str(ROOT / "scripts/gpu-check")])
    script.env["PYTHON"] = sys.executable
    script("--out", "table.md", "--minutes", 9.5)
    table = (tmp_path / "table.md").read_text()
    assert "on a CPU, as a tiny version" in table
    assert "| DDP over gloo, one rank, each hook | 7 passed |" in table
    assert "| px | Batch | Eager | Graphed | Compiled and graphed |" in table
