"""Every AWS call of a launch fails in turn, in four ways. Nothing is left, and never two fleets.

The machines never boot here, so the calls of the rollback are among those that fail.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.rig.cloud import USER, Cloud, Refusal
from tests.support.aws import launch
from tests.support.cli import Cli
from tests.support.hurried import hurried

ARGUMENTS = launch("demo", "demo", 2)
FAULTS = ["error", "lost reply", "ctrl-c", "sigkill"]


def interference(fault, target, process):
    def interfere(call, perform):
        if (call.name, call.occurrence) != target:
            return perform()
        if fault == "error":
            raise Refusal("Blocked")
        if fault == "lost reply":
            with suppress(Refusal):
                perform()
            return None
        try:
            return perform()
        finally:
            os.kill(process().pid, signal.SIGINT if fault == "ctrl-c" else signal.SIGKILL)

    return interfere


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_any_call_leaves_nothing(cli, dry_cloud, fault):
    assert hurried(cli, *ARGUMENTS).wait() == 1
    calls = [call for call in dry_cloud.calls if call.caller == USER]
    # Past these repeats, a poll or a save of the record only does the same again.
    most = {"ec2:RunInstances": 3, "ec2:DescribeInstances": 4, "s3:PutObject": 4}
    targets = [(c.name, c.occurrence) for c in calls if c.occurrence <= most.get(c.name, 2)]
    assert {"ec2:RunInstances", "iam:CreateRole", "ec2:TerminateInstances"} <= dict(targets).keys()
    rollback_begins = targets.index(("s3:GetObject", 1))  # from here on, Ctrl-C is ignored
    terminating = targets.index(("ec2:TerminateInstances", 1))

    for number, target in enumerate(targets):
        cloud = Cloud(cli.folder / f"cloud-{number}")
        try:
            cloud.ec2.boots = False
            laptop, another = (cloud.sign_in(Cli(cli.folder / f"{n}-{number}")) for n in "ab")
            started = []
            cloud.interfere = interference(fault, target, lambda started=started: started[0])
            started.append(hurried(laptop, *ARGUMENTS))
            # These machines never boot, so a launch that gets past its fault ends for that.
            status, said = started[0].wait(), started[0].log.read_text()
            expected = {"sigkill": [-signal.SIGKILL], "ctrl-c": [130, 1]}.get(fault, [1, 2])
            assert status in expected, target
            assert status != 1 or fault != "ctrl-c" or number >= rollback_begins, target
            assert status not in (1, 2) or "Error: " in said, target
            assert target in [(call.name, call.occurrence) for call in cloud.calls]
            if fault != "sigkill":
                assert not cloud.ec2.alive(), target
            if fault == "sigkill" or number >= terminating:
                cloud.interfere = lambda call, perform: perform()
                assert (
                    hurried(another, "down", "--all", "--yes", "--region", "us-east-1").wait() == 0
                ), target
            assert cloud.leftovers() == [], target
            assert len(cloud.ec2.instances) in (0, 2), target
            assert not cloud.denied, target
        finally:
            cloud.close()


@pytest.mark.slow
def test_only_a_lack_of_capacity_moves_on_to_the_next_zone(cli, dry_cloud):
    dry_cloud.ec2.dry_zones, dry_cloud.ec2.doomed_zones = {"us-east-1a"}, {"us-east-1b"}
    hurried(cli, *ARGUMENTS).wait()
    assert [zone for _, zone in dry_cloud.ec2.tokens] == ["us-east-1b", "us-east-1c"]
    assert (dry_cloud.ec2.most_at_once, dry_cloud.leftovers()) == (2, [])


@pytest.mark.parametrize(
    ("refusal", "requests", "fleets"),
    [(Refusal("VcpuLimitExceeded"), 1, 0), (Refusal("RequestLimitExceeded", status=503), 3, 1)],
)
def test_a_quota_stops_the_launch_and_throttling_does_not(
    cli, dry_cloud, refusal, requests, fleets
):
    def refuse_the_first(call, perform):
        if (call.name, call.occurrence) == ("ec2:RunInstances", 2):  # after the dry run
            raise refusal
        return perform()

    dry_cloud.interfere = refuse_the_first
    hurried(cli, *ARGUMENTS).wait()
    assert sum(call.name == "ec2:RunInstances" for call in dry_cloud.calls) == 1 + requests
    assert [zone for _, zone in dry_cloud.ec2.tokens] == ["us-east-1a"] * fleets


@pytest.mark.slow
def test_the_number_of_ec2_calls_does_not_grow_with_the_fleet(cli, dry_cloud):
    def calls(machines):
        before = len(dry_cloud.calls)
        hurried(cli, *launch("demo", "demo", machines)).wait()
        made = [call for call in dry_cloud.calls[before:] if call.operation != "GetConsoleOutput"]
        return sum(call.service == "ec2" and not call.paging for call in made)

    with patch("tests.rig.ec2.PAGE", 50):
        calls(1)  # which makes the profile
        assert calls(4) == calls(64)
    assert len(dry_cloud.ec2.instances) == 69


def test_down_touches_only_the_callers_own_runs(cli, dry_cloud):
    def abandon(call, perform):
        if call.name == "ec2:DescribeInstanceTopology":
            os.kill(command.pid, signal.SIGKILL)
        return perform()

    ec2 = dry_cloud.moto("ec2")
    ec2.create_security_group(GroupName="someone-elses", Description="untagged")
    colleague = dry_cloud.sign_in(Cli(cli.folder / "colleague"))
    colleague.env["IMAGENET18_OWNER"] = "colleague"
    dry_cloud.interfere = abandon
    for person in (colleague, cli):
        (command := hurried(person, *ARGUMENTS)).wait()
    theirs = dry_cloud.ec2.alive()[:2]

    elsewhere = dry_cloud.sign_in(Cli(cli.folder / "elsewhere"))
    elsewhere.env["AWS_DEFAULT_REGION"] = "us-west-2"
    assert hurried(elsewhere, "down", "--all", "--yes").wait() == 0
    assert dry_cloud.ec2.alive() == theirs
    assert ec2.describe_security_groups(GroupNames=["someone-elses"])["SecurityGroups"]


def test_after_down_cron_rents_nothing(cli, dry_cloud, abandoned):
    assert cli.json("status")["state"] == "lost"
    assert hurried(cli, "down", "--yes").wait() == 0
    assert "Nothing to do" in cli("resume", "--when-needed", "--yes").stdout
    assert len(dry_cloud.ec2.instances) == 2


@pytest.mark.slow
def test_resume_can_ask_for_other_machines(cli, dry_cloud):
    (cli.folder / "imagenet18.yaml").write_text("disk_gb: 400\n")
    hurried(cli, *launch("demo", "demo", 2, "--spot", "--zone", "us-east-1b")).wait()
    changes = ["--instance-type", "g4dn.12xlarge", "--no-spot", "--zone", "", "--disk-gb", 500]
    hurried(cli, "resume", "--yes", *changes).wait()
    hurried(cli, "resume", "--yes").wait()

    assert [zone for _, zone in dry_cloud.ec2.tokens] == ["us-east-1b", "us-east-1a", "us-east-1a"]
    record = json.loads(Path(cli.json("status")["dir"], "run.json").read_text())
    assert (record["machines"], record["gpus_per_machine"]) == (2, 4)
    assert (record["options"]["spot"], record["options"]["disk_gb"]) == (False, 500)
