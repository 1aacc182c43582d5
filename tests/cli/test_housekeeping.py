"""Finding, listing and removing runs."""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.support.cli import wait_for
from tests.support.script import SCRIPT, local, wait_until_counting

DAY = 86_400


def copy_run(cli, source, name, **changes):
    folder = shutil.copytree(cli.home / "runs" / source, cli.home / "runs" / name, symlinks=True)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"run": name, "id": name} | changes))


def listed(cli, *options):
    return [each["run"] for each in cli.json("ls", *options)["runs"]]


@pytest.fixture
def finished(cli):
    cli(*local(1, "--name", "op", "--", "once"))


@pytest.fixture
def with_failures(cli, finished):
    copy_run(cli, "op-1", "old-1", state="failed", created=time.time() - 8 * DAY)
    copy_run(cli, "op-1", "new-1", state="failed", created=time.time() - DAY)


def test_each_command_finds_a_run_by_its_name(cli, finished):
    assert cli.json("status", "op")["run"] == "op-1"
    (cli.folder / "op").mkdir()  # the dataset's folder must not hide the run
    assert cli.json("report", "op")["runs"] == ["op-1"]
    assert "ran a script" in cli.error("export", "op")
    assert cli.json("fetch", "op")["dir"] == str(cli.home / "runs/op-1")
    assert "counting from 0" in cli.json("logs", "op", "-n", 1)["lines"][0]["text"]


def test_runs_are_listed_by_state_and_age(cli, with_failures):
    assert cli.json("status", "op")["run"] == "op-1"
    assert "choose among: old-1, new-1, op-1" in cli.error("down", "op")
    assert listed(cli, "--state", "failed") == ["old-1", "new-1"]
    assert listed(cli, "--state", "live,succeeded") == ["op-1"]
    assert listed(cli, "--older-than", "7d") == ["old-1"]
    assert "did you mean 'failed'" in cli.error("ls", "--state", "faild")
    assert "such as 90s" in cli.error("down", "--older-than", "7")


def test_a_runs_size_counts_a_linked_file_once(cli, with_failures):
    before = cli.json("ls")["runs"][0]["bytes"]
    (big := cli.home / "runs/old-1/last.pt").write_bytes(bytes(3_000_000))
    big.with_name("best.pt").hardlink_to(big)
    assert cli.json("ls")["runs"][0]["bytes"] == before + 3_000_000
    assert "8 d" in (row := cli("ls").stdout.splitlines()[1])
    assert f"{(before + 3e6) / 1e6:.1f} MB" in row


def test_runs_are_removed_by_state_and_age(cli, with_failures):
    old_failures = ["down", "--state", "failed", "--older-than", "7d", "--purge"]
    assert "add --yes" in cli.error(*old_failures)
    assert cli.json(*old_failures, "-y")["runs"] == [{"run": "old-1", "down": True, "purged": True}]
    assert "no run named 'nope'" in cli.error("down", "new-1", "nope", "--purge", "-y")
    assert listed(cli) == ["new-1", "op-1"]


def test_a_name_means_its_live_run_and_a_filter_counts_only_as_a_flag(cli, finished):
    copy_run(cli, "op-1", "new-1", state="failed", created=time.time() - DAY)
    cli(*local(1, "--name", "op", "--detach"))
    assert cli.json("stop", "op")["run"] == "op-1.2"
    assert "op-1 is succeeded, and does not" in cli("down", "op-1", "--state", "live").stderr
    (cli.folder / "imagenet18.yaml").write_text("down: {state: lost}\nolder-than: 9d")
    assert "can only be a flag" in cli("down", "new-1", "op-1", "--purge", "-y").stderr
    (cli.folder / "imagenet18.yaml").unlink()
    assert listed(cli) == ["op-1.2"]


def test_a_run_that_only_seems_live_is_not_what_its_name_means(cli, finished):
    cli(*local(1, "--name", "op", "--detach", "--", "once"))  # its record stays at `running`
    wait_for(lambda: not cli.processes())
    assert "choose among" in cli.error("down", "op", "--purge", "-y")


@pytest.mark.slow
def test_down_all_clears_finished_runs_from_their_hosts(cli, hosts):
    host = hosts.add()
    for _ in range(2):
        status = cli.json("launch", *hosts.options(host.name), *SCRIPT, "--", "once")
    assert len(list(host.home.rglob("node-0"))) == 2
    cli("down", "imagenet-1")
    assert len(list(host.home.rglob("node-0"))) == 1
    assert [each["run"] for each in cli.json("down", "--all")["runs"]] == ["imagenet-1.2"]
    assert not list(host.home.rglob("node-0"))
    assert Path(status["results"], "ranks/0.json").exists()
    host.kill()
    assert cli.json("down", "--all")["runs"] == []
    record = json.loads((path := Path(status["dir"], "run.json")).read_text())
    del record["removed"]  # as earlier releases wrote it
    path.write_text(json.dumps(record))
    assert "its folders stay on its nodes" in cli("down", "--all", "-y").stderr


@pytest.mark.parametrize("stray_variable", [{}, {"AWS_CA_BUNDLE": "/etc/ssl/ca.pem"}])
def test_someone_without_aws_hears_of_it_only_from_down_all(cli, stray_variable):
    cli.env |= stray_variable
    for arguments in (["ls"], ["status", "x"], ["stop", "x"], ["down", "--state", "failed"]):
        done = cli(*arguments, status=None)
        assert "AWS" not in done.stdout + done.stderr, arguments
    done = cli("down", "--all")
    assert (done.stdout + done.stderr).count("AWS") == 1


@pytest.mark.slow
def test_a_resume_that_would_fail_is_not_advised(cli):
    no_restart = ["--env", "IMAGENET18_NO_RESTART_STATUS=1"]
    status = cli.json(*local(2, *no_restart, "--", "fail"), status=1)
    assert "rank 1 gives up" in status["error"]
    assert (status["continue_with"], "remove the cause" in status["fix"]) == (None, True)
    assert "Continue" not in cli("status").stdout

    status = cli.json(*local(1, "--max-hours", 3 / 3600), status=1)
    assert (status["continue_with"], "a higher --max-hours" in status["fix"]) == (None, True)

    cli(*local(1, "--name", "other", "--max-hours", 1, "--detach"))
    wait_until_counting(cli, run="other")
    assert cli.json("stop")["continue_with"] == "imagenet18 resume other-1"
