import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

from benchmarks.gpu_check import fit_batches
from benchmarks.thin import thin
from tests.support.cli import ROOT
from tests.support.wheels import make_wheel


def test_batches_shrink_only_on_a_small_gpu():
    phases = [{"ep": 0, "bs": 256}, {"ep": [0, 1], "lr": 1}]
    assert fit_batches(phases, 85) == phases
    assert fit_batches(phases, 16) == [{"ep": 0, "bs": 96}, phases[1]]


def test_thinning_keeps_every_class_and_all_validation_images(tmp_path, colours):
    with tarfile.open(whole := tmp_path / "whole.tgz", "w:gz") as archive:
        archive.add(colours, "colours")
    thin(whole, tmp_path / "thin.tgz", limit := whole.stat().st_size * 2 // 3)
    assert (tmp_path / "thin.tgz").stat().st_size <= limit
    with tarfile.open(tmp_path / "thin.tgz") as archive:
        folders = Counter(os.path.dirname(name) for name in archive.getnames())  # noqa: PTH120
    assert sum(count for folder, count in folders.items() if "/val/" in folder) == 7
    (kept,) = {count for folder, count in folders.items() if "/train/" in folder}
    assert 4 < kept < 12


def test_a_missing_package_is_named_and_then_taken_from_the_wheels(tmp_path, colours):
    def check(*options):
        script = "from benchmarks import gpu_check as g; g.MODULES += ('carried',); g.main()"
        argv = [sys.executable, "-c", script, "--only", "accurate", *options]
        return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)

    assert "--only accurate needs --photos" in check().stderr
    photos = ["--photos", shutil.make_archive(tmp_path / "photos", "tar", colours)]
    assert "lacks carried. Give --wheels" in check(*photos).stderr
    make_wheel(tmp_path, "carried")
    done = check(
        *photos, "--wheels", tmp_path, "--out", tmp_path / "results.md", "--minutes", "1e-6"
    )
    assert (done.returncode, "FAILED: out of time" in done.stdout) == (1, True), done
    assert (tmp_path / "results.md").read_text() == done.stdout
    assert re.findall("### (.*)", done.stdout) == ["Accurate"]
