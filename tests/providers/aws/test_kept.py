"""Machines that `--keep` has kept, and the runs that use them again."""

import base64
import json
import re
import time

import pytest

from tests.support.aws import calls, launch, put_data
from tests.support.cli import wait_for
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
    assert "have --machines 2" in run_hurried(cli, *on("imagenet-2", "--machines", 1))[1]
    assert "add --yes" in cli.error("launch", "--on", "imagenet-2", *SCRIPT, "--max-hours", 2)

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
    assert re.search("has just taken|have ended", said[loser])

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

    assert "has no kept machines" in run_hurried(cli, *on("imagenet-2", *limits))[1]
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
@pytest.mark.parametrize("again", ["--on", pytest.param("resume", marks=pytest.mark.thorough)])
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
        cli("resume", "--yes")
        cli("down")
    else:
        cli(*on("imagenet-1", *packages, "--max-cost", 5, "--", "once"))
    assert (len(cloud.ec2.instances), cloud.leftovers()) == (1, [])


def test_only_an_ended_run_that_kept_its_machines_can_be_named(cli, dry_cloud):
    run_hurried(cli, *launch("demo", "demo", 1, "--keep", "10m"))  # whose machine never boots
    status, said = run_hurried(cli, *on("imagenet-1", "--max-cost", 1))
    assert (status, "has no kept machines" in said, dry_cloud.leftovers()) == (2, True, [])
    assert "did you mean 'imagenet-1'" in run_hurried(cli, *on("imagnet-1"))[1]
