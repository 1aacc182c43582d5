"""What the release stored still opens, and its runs still resume."""

import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from imagenet18.formats.event_types import read_events
from tests.release.record import write_images
from tests.support.cli import wait_for
from tests.support.datasets import TINY_SCHEDULE
from tests.support.release import (
    COMMIT,
    FIXTURES,
    assert_has_released_keys,
    check_out,
    install_released_run,
    offered,
    released_cli,
)
from tests.support.trainer import assert_identical, train_here

# The released trainer, once to the end and once stopped after three of the first epoch's six steps.
TRAIN = """
import sys
from imagenet18.formats.beat import Pulse
from training.assembly import train
from training.request import read_request

for folder, stop in (("unbroken", False), ("stopped", True)):
    argv = [*sys.argv[2:], "--logdir", f"{sys.argv[1]}/{folder}", "--device", "cpu", "-j", "0"]
    train(read_request(argv, 1), lambda: stop, Pulse())
"""


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    if not check_out(folder := tmp_path_factory.mktemp("release")):
        pytest.skip(f"needs commit {COMMIT} in this checkout's history")
    return folder


def test_a_record_and_its_events_open(cli):
    install_released_run(cli)
    assert offered("status").items() <= cli.json("status").items()
    assert [each["run"] for each in cli.json("ls")["runs"]] == ["imagenet-1"]
    cli("report", "-o", "report.html")
    assert len((cli.folder / "report.tsv").read_text().splitlines()) == 3


def test_a_pack_opens_and_packing_keeps_its_keys(cli, tiny):
    found = cli.json("data", "check", FIXTURES / "pack")
    assert found["classes"] == ["blue", "green", "red"]
    assert (found["train_images"], found["val_images"]) == (18, 3)
    write_images(cli.folder / "images")
    packed = cli.json("data", "prepare", "images", "pack", "--schedule", tiny)
    assert_has_released_keys("data prepare", packed)


@pytest.mark.slow
def test_a_mid_epoch_checkpoint_resumes_to_the_releases_own_weights(
    released_code, tmp_path, colours, tiny_resnet
):
    argv = [colours, "--schedule", tiny_resnet, "--fp16"]
    subprocess.run([sys.executable, "-c", TRAIN, tmp_path, *argv], cwd=released_code, check=True)
    stopped = torch.load(tmp_path / "stopped/last.pt")
    assert stopped["position"]["images_done"] == 18

    # With torch's own fp16 kernels, as the release had: another order of summing changes last bits.
    with patch("training.devices.base._HalfProducts", nullcontext):
        train_here(*argv, "--logdir", tmp_path / "stopped", "--auto-resume")
    theirs, ours = (torch.load(tmp_path / name / "last.pt") for name in ("unbroken", "stopped"))
    assert theirs.keys() <= ours.keys()
    assert_identical(theirs["model"], ours["model"])
    assert_identical(theirs["momentum"], ours["momentum"])
    assert ours["scaler"] == theirs["scaler"] != stopped["scaler"]
    assert ours["position"] | {"elapsed": 0} == theirs["position"] | {"elapsed": 0}


@pytest.mark.slow
def test_a_run_that_the_release_started_is_stopped_resumed_scored_and_exported(released_code, cli):
    shutil.copytree(FIXTURES / "pack", cli.folder / "pack")
    (cli.folder / "s.yaml").write_text(TINY_SCHEDULE.replace("[0, 2]", "[0, 8]"))
    launch = ["launch", "--provider", "local", "--data", "pack", "--schedule", "s.yaml", "--detach"]
    released_cli(released_code, cli.folder)(*launch)
    events = cli.node_folder("imagenet-1", 0) / "results/events.jsonl"
    wait_for(lambda: events.exists() and events.stat().st_size)
    assert cli.json("stop")["state"] == "stopped"
    assert torch.load(cli.home / "runs/imagenet-1/last.pt")["position"]["images_seen"] > 0

    status = cli.json("resume")
    assert (status["state"], status["attempt"], status["epoch"]) == ("succeeded", 2, 7)
    assert_has_released_keys("status", status)
    for name in ("ls", "eval", "export"):
        assert_has_released_keys(name, cli.json(name))
    newest = {event["kind"]: event for event in read_events(cli.home / "runs/imagenet-1")}
    assert newest["start"]["position"]["steps"] > 0
    for kind in ("start", "phase", "step", "epoch", "end"):
        assert_has_released_keys(f"{kind} event", newest[kind])
    record = json.loads((cli.home / "runs/imagenet-1/run.json").read_text())
    assert json.loads((FIXTURES / "run.json").read_text()).keys() <= record.keys()
