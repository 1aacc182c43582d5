"""Nothing is deleted or replaced that we did not make and the user did not name."""

import json
import shutil

import pytest

from imagenet18.errors import UsageError
from tests.support.cli import Cli, wait_for
from tests.support.datasets import read_files, write_files
from tests.support.release import FIXTURES, install_released_run
from tests.support.script import local, saved, wait_until_counting


@pytest.mark.parametrize("theirs", [["readme.txt", ".scratch/notes.txt"], ["only/a/folder.txt"]])
def test_a_refused_destination_is_left_as_it_was(cli, colours, theirs):
    write_files(cli.folder / "D", before := dict.fromkeys(theirs, "mine"))
    assert "holds other files" in cli.error("data", "prepare", colours, "D")
    assert read_files(cli.folder / "D") == before


@pytest.mark.slow
def test_a_copy_of_the_state_folder_acts_only_on_itself_and_a_moved_one_keeps_its_run(cli):
    cli(*local(1, "--detach", "--max-restarts", 0))
    wait_until_counting(cli)
    copy = Cli(cli.folder / "copy")
    shutil.copytree(
        cli.home, copy.home, symlinks=True, ignore=shutil.ignore_patterns("*.tmp", "*.part")
    )
    copy("down", "--purge", "--yes")
    assert not list(copy.home.glob("runs/*"))
    assert cli.json("status")["state"] == "running"

    moved = Cli(cli.folder / "moved")
    cli.home.rename(moved.home)
    # The script's own absolute path has gone, so it ends, but it must not pass for lost.
    status = wait_for(lambda: (s := moved.json("status"))["state"] != "running" and s, pause=0.5)
    assert (status["state"], "FileNotFoundError" in status["error"]) == ("failed", True)
    assert saved(status)["attempt"] == 1
    wait_for(lambda: not cli.processes(), 5)
    assert not cli.home.exists()


@pytest.mark.slow
def test_a_trainer_goes_on_in_a_moved_state_folder(cli, colours, tiny):
    cli(
        "launch",
        "--provider",
        "local",
        "--data",
        colours,
        "--schedule",
        tiny,
        "--epochs",
        999,
        "--detach",
    )
    cli.wait_for_event("imagenet-1", "step")
    moved = Cli(cli.folder / "moved")
    cli.home.rename(moved.home)
    assert moved.json("status")["state"] == "running"
    assert "is down" in moved("down", "--all", "--yes").stdout
    wait_for(lambda: not cli.processes(), 5)
    assert not cli.home.exists()


def test_a_released_run_that_ended_unseen_is_found_in_its_moved_folder(cli):
    run = install_released_run(cli, "/where/it/was", state="running", fetched=False)
    done = {"version": 1, "state": "succeeded", "time": 1798262042}
    write_files(run / "nodes/0/results", {"node-0.json": json.dumps(done), "best.pt": "weights"})
    assert cli.json("status")["state"] == "succeeded"
    assert (run / "best.pt").read_text() == "weights"


def test_a_logdir_with_the_users_checkpoints_is_refused(cli, colours, tiny):
    write_files(cli.folder / "mylogs", before := {"best.pt": "mine", "last.pt": "mine too"})
    launch = ["launch", "--provider", "local", "--data", colours, "--schedule", tiny]
    assert "which this run would replace" in cli.error(*launch, "--", "--logdir", "mylogs")
    assert read_files(cli.folder / "mylogs") == before


def test_purge_says_that_a_logdir_is_left(cli):
    run = install_released_run(cli)
    record = json.loads((run / "run.json").read_text())
    record["nodes"][0]["results"] = str(cli.folder / "mylogs")
    (run / "run.json").write_text(json.dumps(record))
    assert (
        f"but for those in its --logdir, {cli.folder}/mylogs"
        in cli("down", "--purge", "--yes").stdout
    )


@pytest.mark.parametrize("target", ["notes.txt", "pack/manifest.json"])
def test_a_sheet_replaces_no_other_kind_of_file(cli, target):
    shutil.copytree(FIXTURES / "pack", cli.folder / "pack")
    (cli.folder / "notes.txt").write_text("mine")
    before = (cli.folder / target).read_bytes()
    assert "no earlier sheet" in cli.error("data", "check", "pack", "--sheet", target)
    assert (cli.folder / target).read_bytes() == before


def test_a_report_replaces_only_its_own_files_and_the_named_one(cli):
    install_released_run(cli)
    write_files(cli.folder, {"results.tsv": "mine", "report.html": "mine"})
    for _ in range(2):
        assert "results.tsv is not ours" in cli("report", "-o", "results.html").stderr
    assert "name it with -o" in cli.error("report")
    assert {(cli.folder / name).read_text() for name in ("results.tsv", "report.html")} == {"mine"}
    for _ in range(2):
        assert "new.tsv" in cli("report", "-o", "new.html").stdout


@pytest.mark.parametrize(("theirs", "named"), [("m.pth", False), ("m.pth.json", True)])
def test_an_export_replaces_no_file_that_was_not_named(tmp_path, theirs, named):
    from training.tools.models import export

    (tmp_path / theirs).write_text("mine")
    with pytest.raises(UsageError, match="not part of an export"):
        export("best.pt", str(tmp_path / "m.pth"), named)
    assert read_files(tmp_path) == {theirs: "mine"}


def test_a_stale_copy_of_the_record_cannot_undo_a_stop(cli):
    from imagenet18.formats import transitions
    from imagenet18.formats.record import Handle
    from imagenet18.runs.run import Run

    folder = install_released_run(cli, state="running", fetched=False)
    stale, fresh = Run.open(folder), Run.open(folder)
    fresh.apply(transitions.Cancelled())
    stale.apply(transitions.HandleChanged(Handle("a-region")))
    stale.apply(transitions.Started())
    record = Run.open(folder).record
    assert (record.state, record.handle["region"]) == ("stopped", "a-region")
