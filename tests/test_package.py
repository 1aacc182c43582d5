"""The wheel, installed outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.cli import ROOT, Cli


@pytest.mark.slow
def test_the_wheel_claims_one_name_and_trains_from_its_own_files(tmp_path, colours, tiny):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["imagenet18"]

    # An environment with this one's dependencies, and without its link to the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "wheel.pth").write_text(f"{site}\n{sysconfig.get_path('purelib')}\n")
    cli = Cli(tmp_path, (tmp_path / "env/bin/python", "-m", "imagenet18"))
    cli.env["PYTHONPATH"] = os.pathsep.join(
        path for path in cli.env.get("PYTHONPATH", "").split(os.pathsep) if path != str(ROOT)
    )
    status = cli.json("launch", "--provider", "local", "--data", colours, "--schedule", tiny)
    assert status["state"] == "succeeded"
    assert str(site) in (cli.home / "runs/imagenet-1/task-0.cmd").read_text()
