"""`doctor` refuses whatever `launch` refuses, in the same words, and leaves nothing behind."""

import shutil
import subprocess
import sys

import pytest

from tests.support.script import local

pytestmark = pytest.mark.slow


@pytest.fixture
def bare_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare/bin/python"


def assert_both_refuse(cli, expected, *options):
    assert expected in cli.json("doctor", *options, status=2)["error"]
    assert expected in cli.error("launch", *options)


def test_on_this_computer(cli, colours, tiny, bare_python):
    here = ["--provider", "local", "--schedule", tiny]
    assert cli.json("doctor", *here, "--data", colours)["ok"]
    assert sorted(path.name for path in cli.folder.iterdir()) == ["bare", "tiny.yaml"]

    assert_both_refuse(cli, "torch is not installed for", *here, "--python", bare_python)
    assert_both_refuse(cli, "has no validation set", *here, "--data", colours / "train")
    assert_both_refuse(cli, "there is no file", *here, "--", "--resume", "gone.pt")

    (cli.folder / "logs").mkdir()
    (cli.folder / "logs/best.pt").touch()
    assert_both_refuse(cli, "this run would replace", *here, "--", "--logdir", "logs")
    assert_both_refuse(cli, "cannot be made", *here, "--", "--logdir", "logs/best.pt/x")

    (cli.folder / "imagenet18.yaml").write_text("launch: {data: /nope}")
    assert "there is no folder /nope" in cli.json("doctor", *here, status=2)["error"]
    (cli.folder / "imagenet18.yaml").unlink()

    damaged = shutil.copytree(colours / "train", cli.folder / "damaged")
    (damaged / "red/002.jpg").write_bytes(b"not an image")
    unsplit = [*here, "--data", damaged, "--val-fraction", 0.2]
    assert_both_refuse(cli, "red/002.jpg", *unsplit)
    assert cli.json("doctor", *unsplit, "--skip-bad")["ok"]

    cli(*local(1, "--detach"))
    assert_both_refuse(cli, "imagenet-1 is still live", *here)


def test_over_ssh(cli, hosts, colours, tiny):
    host = hosts.add()
    options = [*hosts.options(host.name), "--schedule", tiny]
    assert cli.json("doctor", *options, "--data", colours)["ok"]
    assert not list(host.home.rglob("*imagenet18-*"))

    on_node = [*options, "--data", f"node:{colours}"]
    assert_both_refuse(cli, "there is no file", *on_node, "--", "--resume", "head.safetensors")
    assert_both_refuse(cli, "/nowhere", *options, "--data", "node:/nowhere")
    checks = cli.json("doctor", *on_node, "--schedule", 1)["checks"]
    assert any("does not suit 36 images" in check["detail"] for check in checks)


def test_on_slurm(cli, slurm, tiny):
    options = ["--provider", "slurm", "--no-gpu", "--data", "demo", "--schedule", tiny]
    failure = cli.json("doctor", *options, "--", "--resume", "/gone.pt", status=2)
    assert "there is no file /gone.pt" in failure["error"]
    assert not list(cli.folder.glob(".imagenet18-*"))
