"""Machines that `--keep` has kept, and the runs that use them again."""

import base64
import json
import time
from pathlib import Path

import pytest

from tests.rig.cloud import Refusal
from tests.support.aws import calls, launch, put_data
from tests.support.cli import Cli, wait_for
from tests.support.hurried import run_hurried
from tests.support.script import SCRIPT, rented, saved
from tests.support.wheels import make_wheel


def on(run, *options):
    return ["launch", "--on", run, "--yes", *SCRIPT, *options]


@pytest.mark.slow
def test_one_of_two_launches_takes_the_fleet_with_its_data_and_a_new_deadline(cli, cloud):
    options = ["--data", put_data(cloud), "--keep", "10m", "--max-hours", 0.5, "--json"]
    first = json.loads(cli(*rented(2, *options, "--", "once")).stdout)
    assert first["kept_until"] == pytest.approx(time.time() + 600, abs=120)
    machines, before = cloud.ec2.alive(), len(cloud.calls)
    assert "succeeded, kept*" in run_hurried(cli, "ls")[1]
    stale = cloud.sign_in(Cli(cli.folder / "elsewhere"))
    run_hurried(stale, "ls")
    (cli.folder / "imagenet18.yaml").write_text("machines: 4")  # which is not for these machines
    assert "have --machines 2" in run_hurried(cli, *on("imagenet-2", "--machines", 1))[1]
    assert "add --yes" in cli.error("launch", "--on", "imagenet-2", *SCRIPT, "--max-hours", 2)

    def refuse_tags(call, perform):
        if call.operation == "CreateTags" and call.occurrence > 2:  # past both dry runs
            raise Refusal("Blocked")
        return perform()

    cloud.interfere = refuse_tags
    leases = [machine.sandbox.folder / "var/imagenet18/lease" for machine in machines]
    untouched = list(map(Path.read_text, leases))
    assert "Blocked" in cli.error(*on("imagenet-2", "--max-hours", 2), status=1)
    assert list(map(Path.read_text, leases)) == untouched
    before = len(cloud.calls)

    # Neither goes on until both have passed their checks.
    def meet(call, perform):
        if call.operation == "PutRolePolicy":
            wait_for(lambda: len(calls(cloud, "PutRolePolicy", before)) >= 2, 50)
        return perform()

    cloud.interfere = meet
    limits = ["--max-hours", 2, "--keep", "10m", "--", "once"]
    rivals = {name: cli.spawn(*on("imagenet-2", "--name", name, *limits)) for name in "ab"}
    said = {name: rival.communicate(timeout=300)[0] for name, rival in rivals.items()}
    winner, loser = sorted(rivals, key=lambda name: rivals[name].returncode)
    assert (rivals[winner].returncode, rivals[loser].returncode) == (0, 2), said
    assert "another launch has them" in said[loser]

    second = cli.json("status", f"{winner}-2")
    assert saved(second)["data"] == {"one.csv": "1,2"}
    assert (calls(cloud, "RunInstances", before), cloud.ec2.alive()) == ([], machines)
    reads = [c for c in calls(cloud, "GetObject", before) if c.resource.endswith("one.csv")]
    assert len(reads) == 2  # each node's one-byte check of its access; a copy would add two more
    assert second["deadline"] - time.time() == pytest.approx(7200, abs=300)
    for machine in machines:
        assert b"%d" % first["deadline"] in base64.b64decode(machine.request["UserData"])
        moved = machine.sandbox.folder / "var/imagenet18/lease.deadline"
        assert int(moved.read_text()) == second["deadline"]

    assert f"give --on {winner}-2" in run_hurried(cli, *on("imagenet-2", *limits))[1]
    # As for a `down` that read the record before the machines changed owner, and then asked.
    record = f"{first['output'].split('/', 3)[3]}/run.json"
    cloud.moto("s3").delete_object(Bucket=first["output"].split("/")[2], Key=record)
    assert run_hurried(stale, "down", "imagenet-2", "--yes")[0] == 0
    for run in ("imagenet-2", f"{loser}-2"):
        assert run_hurried(cli, "down", run, "--yes")[0] == 0
    assert cloud.ec2.alive() == machines
    (machines[0].sandbox.folder / "var/imagenet18/lease.deadline").write_text("1\n")
    wait_for(lambda: not machines[0].alive)
    status, refused = run_hurried(cli, *on(f"{winner}-2", *limits))
    assert (status, "only 1 of the 2 kept machines" in refused) == (2, True)
    assert run_hurried(cli, "down", "--all", "--yes")[0] == 0
    assert cloud.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("again", ["--on", "resume"])
def test_a_fleet_whose_set_up_fails_is_kept_for_a_second_try(cli, cloud, again):
    make_wheel(wheels := cli.folder / "wheels", "other")
    packages = ["--pip", "absent", "--wheelhouse", wheels]
    said = cli.error(*rented(1, *packages, "--keep", "10m", "--", "once"), status=1)
    assert ("--pip failed" in said, "launch --on imagenet-1" in said) == (True, True)
    (machine,) = cloud.ec2.alive()
    lease = int((machine.sandbox.folder / "var/imagenet18/lease").read_text())
    assert lease - time.time() == pytest.approx(600, abs=120)
    assert machine.id in (cli.home / f"runs/imagenet-1/console-{machine.id}.log").read_text()

    make_wheel(wheels, "absent")
    if again == "resume":
        assert "Using the same machines again" in cli("resume", "--yes").stderr
        cli("down")
    else:
        second = cli(*on("imagenet-1", *packages, "--max-cost", 5, "--", "once"))
        assert "Using the machines that imagenet-1 kept" in second.stderr
    assert (len(cloud.ec2.instances), cloud.leftovers()) == (1, [])


@pytest.mark.slow
def test_a_resume_leaves_the_machines_to_a_launch_that_has_claimed_them(cli, cloud):
    cli(*rented(2, "--keep", "10m", "--max-restarts", 0, "--", "fail"), status=1)
    machines, before = cloud.ec2.alive(), len(cloud.calls)

    def tag_only_once_the_resume_has_tried_to_claim(call, perform):
        def claims():
            return [c for c in calls(cloud, "PutObject", before) if ".machines-" in c.resource]

        if call.operation == "CreateTags" and claims():
            wait_for(lambda: len(claims()) > 1, 55)
        return perform()

    cloud.interfere = tag_only_once_the_resume_has_tried_to_claim
    taker = cli.spawn(*on("imagenet-2", "--name", "new", "--max-cost", 5, "--detach"))
    wait_for(lambda: len(calls(cloud, "CreateTags", before)) > 1 or taker.poll())
    cli("resume", "imagenet-2", "--yes", "--detach", "--", "on and on")
    assert (taker.wait(), cloud.ec2.alive()[:2], len(cloud.ec2.alive())) == (0, machines, 4)


@pytest.mark.slow
def test_a_launch_leaves_the_machines_to_a_resume_that_began_after_its_checks(cli, cloud):
    cli(*rented(2, "--keep", "10m", "--max-restarts", 0, "--", "fail"), status=1)
    before, resumed = len(cloud.calls), []

    def hold_the_launch(call, perform):
        if call.operation == "PutRolePolicy" and calls(cloud, call.operation, before) == [call]:
            wait_for(lambda: resumed, 55)
        return perform()

    cloud.interfere = hold_the_launch
    late = cli.spawn(*on("imagenet-2", "--name", "new", "--max-cost", 5, "--detach"))
    wait_for(lambda: calls(cloud, "PutRolePolicy", before) or late.poll())
    resumed.append(cli("resume", "imagenet-2", "--yes", "--detach", "--", "on and on"))
    assert (late.wait(100), len(cloud.ec2.instances), len(cloud.ec2.alive())) == (2, 2, 2)
    assert cli.json("status", "imagenet-2")["state"] == "running"


def test_only_an_ended_run_that_kept_its_machines_can_be_named(cli, dry_cloud):
    run_hurried(cli, *launch("demo", "demo", 1, "--keep", "10m"))  # whose machine never boots
    status, said = run_hurried(cli, *on("imagenet-1", "--max-cost", 1))
    assert (status, "has no kept machines" in said, dry_cloud.leftovers()) == (2, True, [])
    assert "did you mean 'imagenet-1'" in run_hurried(cli, *on("imagnet-1"))[1]
