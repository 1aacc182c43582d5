"""Runs all of `scripts/gpu-check` on a CPU: `pytest benchmarks/test_gpu_check.py`."""

import sys
import tarfile

from tests.support.cli import ROOT, Cli


def test_the_tiny_version_passes_on_a_cpu_and_writes_its_tables(tmp_path, colours):
    with tarfile.open(tmp_path / "photos.tgz", "w:gz") as archive:
        archive.add(colours, "colours")
    script = Cli(tmp_path, [str(ROOT / "scripts/gpu-check")])
    script.env["PYTHON"] = sys.executable
    script("--out", "results.md", "--photos", "photos.tgz")
    results = (tmp_path / "results.md").read_text()
    assert "on a CPU, as a tiny version" in results
    assert "| px | Batch | Ours | On JPEGs | Plain | Compiled | Pause |" in results
    assert "The main job: stopped in epoch" in results
    assert "| 24 epochs, seed 0 |" in results
