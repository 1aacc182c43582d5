"""Nothing keeps a machine alive, no cap is dropped, and nothing is rented that cannot work."""

import json
import shutil
import subprocess

import pytest
from werkzeug.wrappers import Response

from tests.rig.cloud import Refusal
from tests.rig.sandbox import find
from tests.support.aws import launch
from tests.support.cli import wait_for
from tests.support.datasets import write_files
from tests.support.hurried import run_hurried
from tests.support.release import install_released_run
from tests.support.script import local, wait_until_counting

DAMAGE = {
    "no epochs": lambda record: record.pop("epochs"),
    "created as text": lambda record: record.update(created="today"),
    "an unknown provider": lambda record: record.update(provider="gcp"),
    "no attempts": lambda record: record.update(attempts=[]),
    "an empty speed": lambda record: record.update(speeds=[{}]),
}


def damage(run, how):
    record = json.loads((run / "run.json").read_text())
    how(record)
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["down --yes", "down --all --yes", "stop"])
def test_a_full_disk_keeps_no_machine(cli, abandoned, sandboxes, command):
    shutil.copytree(cli.home, cli.folder / "before")
    # With a second link to each file, deleting the run's key makes no room.
    fill = 'cp -a before/. "$0"; cp -al "$0/runs" "$0/links"; cat /dev/zero >"$0/filler"; "$@"'
    small_disk = [find("bwrap"), "--dev-bind", "/", "/", "--size", "1048576", "--tmpfs", cli.home]
    argv = [*small_disk, "sh", "-c", fill, cli.home, *cli.program, *command.split()]
    done = subprocess.run(argv, cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    assert abandoned.leftovers() == [], done.stderr
    assert "record" in done.stderr
    assert "[Errno 28]" in done.stderr


def test_odd_records_keep_no_other_run_alive_and_are_named(cli, abandoned):
    for number, how in enumerate(DAMAGE.values()):
        damage(install_released_run(cli, name=f"odd-{number}"), how)
    (cli.home / "runs/odd-5/run.json").mkdir(parents=True)
    (cli.folder / "imagenet18.yaml").mkdir()
    status, said = run_hurried(cli, "down", "--all", "--yes")
    assert (status, abandoned.leftovers()) == (0, [])
    (cli.folder / "imagenet18.yaml").rmdir()
    status, listed = run_hurried(cli, "ls")
    assert (status, run_hurried(cli, "launch", "--dry-run")[0]) == (0, 0)
    for number in range(6):
        assert f"odd-{number}/run.json" in said
        assert f"odd-{number}/run.json" in listed


@pytest.mark.parametrize("how", ["emptied", "no epochs", "a bad handle"])
def test_a_run_with_a_damaged_record_is_ended_and_removed_by_name(cli, abandoned, how):
    run = cli.home / "runs/imagenet-2"
    if how == "emptied":
        (run / "run.json").write_text("")
    else:
        damage(run, DAMAGE.get(how, lambda record: record["handle"].update(instances=7)))
    assert run_hurried(cli, "down", "imagenet-2", "--purge", "--yes")[0] == 0
    assert (abandoned.leftovers(), list(cli.home.glob("runs/*"))) == ([], [])


@pytest.mark.slow
def test_a_local_run_with_an_emptied_record_is_ended(cli):
    cli(*local(1, "--detach"))
    wait_until_counting(cli)
    (cli.home / "runs/imagenet-1/run.json").write_text("")
    assert "run.json is damaged" in cli.error("status", "imagenet-1", status=1)
    cli("down", "--all", "--yes")
    wait_for(lambda: not cli.processes(), 5)


@pytest.mark.parametrize("broken", ["DescribePlacementGroups", "DescribeRegions", "HeadBucket"])
def test_a_failed_look_up_keeps_no_machine_and_is_said(cli, abandoned, broken):
    def interfere(call, perform):
        if call.operation == {"HeadBucket": "ListBucket"}.get(broken, broken):
            return Response("<html>Internal Server Error", 500)
        return perform()

    shutil.rmtree(cli.home)  # so that only the search can find them
    abandoned.interfere = interfere
    status, said = run_hurried(cli, "down", "--all", "--yes")
    assert (status, abandoned.ec2.alive()) == (1, [])
    assert "could not be searched" in said


def test_machines_that_could_not_be_ended_are_said(cli, abandoned):
    def refuse(call, perform):
        if call.operation == "TerminateInstances":
            raise Refusal("Blocked")
        return perform()

    abandoned.interfere = refuse
    status, said = run_hurried(cli, "down", "--all", "--yes")
    assert (status, "may still be running" in said) == (1, True)
    assert "ignored AwsError" in (cli.home / "runs/imagenet-2/debug.log").read_text()


def test_an_aws_config_without_keys_is_no_failure(cli):
    write_files(cli.folder, {".aws/config": "[default]\nregion = us-east-1"})
    assert "AWS was not searched" in cli("down", "--all").stderr


def test_a_cap_in_the_config_holds_where_machines_are_rented(cli):
    write_files(cli.folder, {"imagenet18.yml": "max-cost: 50\nspot: true\ntag: [x=y]"})
    assert cli.json("launch", "--dry-run")["limit"]["usd"] == pytest.approx(50)
    assert "max-cost is for rented machines" in cli(*local(1, "--dry-run")).stderr


def test_a_cap_that_is_not_read_or_has_no_price_yet_is_said(cli):
    write_files(cli.folder, {"imagenet18.yaml.txt": "max-cost: 50"})
    done = cli("launch", "--dry-run", "--instance-type", "x9.big", "--max-cost", 5)
    assert "imagenet18.yaml.txt is not read" in done.stderr
    assert "--max-cost is not applied" in done.stdout


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        (["--stall-timeout", "0.0001s"], [], "a second or more"),
        (["--keep", "10"], [], "--keep cannot be '10'"),
        ([], ["--resume", "./nope.pt"], "not on this computer, and node 0 is new"),
        ([], ["--dist-url", "junk"], "--dist-url 'junk'"),
        ([], ["--dist-backend", "nccl"], "needs GPUs"),
        ([], ["--precision", "bf16", "--size", 16], "bf16 gradients are wrong"),
    ],
)
def test_what_cannot_work_rents_nothing(cli, dry_cloud, options, flags, expected):
    status, said = run_hurried(cli, *launch("demo", "demo", 2, *options), *flags)
    assert (status, expected in said, dry_cloud.calls) == (2, True, [])


def test_a_bad_value_is_found_at_once_on_any_provider_and_a_stored_one_wedges_nothing(cli):
    assert "--stall-timeout cannot be '10'" in cli.error(*local(1, "--stall-timeout", 10))
    run = install_released_run(cli, state="running", fetched=False)
    damage(run, lambda record: record["options"].update(keep="10", stall_timeout="10"))
    assert cli.json("stop")["state"] == "lost"
    assert "--stall-timeout cannot be '10'" in cli.error("resume")
    assert "there is no folder" in cli.error("resume", "--stall-timeout", "1m")
