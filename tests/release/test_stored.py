"""What a release stored on this computer still opens, and its runs still fetch and resume."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cli import read_events, wait_for
from tests.support.datasets import write_files
from tests.support.release import (
    FIXTURES,
    RELEASES,
    assert_as_released,
    install_released_run,
    unpack,
)
from tests.support.script import saved

OUTCOME = ("id", "state", "attempt", "epoch", "top1", "best_top1", "val_images", "nodes")


def assert_same_outcome(status, then):
    assert {key: status[key] for key in OUTCOME} == {key: then[key] for key in OUTCOME}


def test_the_first_releases_record_and_events_open(cli):
    install_released_run(cli)
    then = {"id": "f803d33c9518", "state": "succeeded", "epoch": 1, "top1": 100, "val_images": 3}
    assert then.items() <= cli.json("status").items()
    assert [each["run"] for each in cli.json("ls")["runs"]] == ["imagenet-1"]
    cli("report", "-o", "report.html")
    assert len((cli.folder / "report.tsv").read_text().splitlines()) == 3


def test_every_schedule_key_means_what_it_did(cli):
    shown = cli.json("schedule", "show", FIXTURES / "every-key.yaml")
    then = json.loads((FIXTURES / "every-key.json").read_text())
    assert shown["trainer"] == then["trainer"]
    for now, before in zip(shown["epochs"], then["epochs"], strict=True):
        assert before.items() <= now.items()


def test_each_releases_pack_opens(cli):
    unpack("pack", cli.folder)
    for pack in (FIXTURES / "pack", "pack"):
        found = cli.json("data", "check", pack)
        assert found["classes"] == ["blue", "green", "red"]
        assert (found["train_images"], found["val_images"]) == (18, 3)


@pytest.mark.slow
def test_a_finished_run_opens_and_is_scored_and_exported(cli):
    import torch

    unpack("pack", cli.folder)
    then = unpack("finished", cli.folder)
    assert_same_outcome(cli.json("status"), then["status"])
    assert "Training ended" in cli("logs").stdout
    cli("fetch")
    cli("report", "-o", "report.html")
    assert len((cli.folder / "report.tsv").read_text().splitlines()) == 3
    assert then["eval"].items() <= cli.json("eval").items()

    cli("export", "-o", "again.pth")
    unpack("export", cli.folder)
    assert_as_released(*(torch.load(cli.folder / name) for name in ("again.pth", "model.pth")))
    cli("down", "--yes")
    assert (cli.home / "runs/imagenet-1/best.pt").exists()


@pytest.mark.slow
def test_an_export_predicts_what_it_did(cli):
    then = unpack("export", cli.folder)["predict"]["predictions"]
    (cli.folder / "net").mkdir()
    shutil.copy(RELEASES / "net.py", cli.folder / "net")
    model = ["model.pth", "--code", "net", "--arch", "net:build"]
    now = cli.json("predict", *model, "images/val")["predictions"]
    for ours, theirs in zip(now, then, strict=True):
        best, best_then = ours["top"][0], theirs["top"][0]
        assert (ours["path"], best["class"]) == (theirs["path"], best_then["class"])
        assert best["probability"] == pytest.approx(best_then["probability"], rel=1e-4)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(cli):
    from tests.support.trainer import weights

    unpack("pack", cli.folder)
    then = unpack("stopped", cli.folder)
    assert_same_outcome(cli.json("status"), then["status"])
    # The release's own code is still there, and had a package where there is now a module.
    for folder in cli.home.glob("runs/*/nodes/[01]"):
        write_files(folder, {"training/metrics/__init__.py": ""})

    status = cli.json("resume")
    assert (status["state"], status["attempt"], status["epoch"]) == ("succeeded", 2, 7)
    assert [start["position"]["steps"] for start in read_events(status["dir"], "start")] == [0, 2]
    final = weights(Path(status["dir"], "final.pt"))
    assert_as_released(final, weights(cli.folder / "unbroken.pt"))


def test_a_scripts_results_that_were_left_on_its_nodes_are_fetched(cli):
    unpack("unfetched-script", cli.folder)
    cli("fetch")
    status = cli.json("status")
    assert (status["state"], status["fetched"]) == ("succeeded", True)
    cli("down", "--yes")
    assert [saved(status, rank)["argv"] for rank in (0, 1)] == [["once"], ["once"]]


@pytest.mark.slow
def test_a_stopped_script_resumes_from_its_results(cli):
    then = unpack("stopped-script", cli.folder)
    assert_same_outcome(status := cli.json("status"), then["status"])
    counts = [saved(status, rank)["count"] for rank in (0, 1)]

    cli("resume", "--detach")
    for rank, count in enumerate(counts):
        line = f"counting from {count} in attempt 2"
        wait_for(lambda rank=rank, line=line: line in cli("logs", "--node", rank).stdout, 60)
    status = cli.json("stop")
    for rank in (0, 1):
        assert saved(status, rank)["attempt"] == 2
        assert saved(status, rank)["found"] == ["0.json", "1.json"]
