"""Scarce machines: `--wait`, several types, reservations and Capacity Blocks."""

import base64
import os
import re
import signal
import time
from datetime import UTC, datetime

import pytest

from tests.rig.cloud import USER, Cloud, Refusal
from tests.support.aws import calls, launch, published, record_of
from tests.support.cli import Cli, wait_for
from tests.support.hurried import hurried, run_hurried
from tests.support.script import SCRIPT, rented

ONE_ZONE = ["--zone", "us-east-1a"]
WAITING = launch("demo", "demo", 2, "--wait", "1h", *ONE_ZONE)


def capacity_from_request(cloud, number):
    cloud.ec2.has_capacity = lambda *_: len(cloud.ec2.asked) >= number


def block(cloud, starts_in, ends_in, state="active", **more):
    def at(seconds):
        return datetime.fromtimestamp(int(time.time()) + seconds, UTC)

    cloud.ec2.reservations["cr-1"] = {
        "State": state,
        "InstanceType": "g4dn.xlarge",
        "AvailableInstanceCount": 2,
        "AvailabilityZone": "us-east-1c",
        "ReservationType": "capacity-block",
        "StartDate": at(starts_in),
        "EndDate": at(ends_in),
    } | more
    return cloud.ec2.reservations["cr-1"]


@pytest.mark.slow
def test_capacity_comes_at_the_fifth_try_in_the_second_type(cli, cloud):
    ec2, first, second = cloud.ec2, "g4dn.xlarge", "g5.xlarge"
    cloud.markets.prices = {first: 0.5, second: 2}
    seen_queued = []
    ec2.has_capacity = lambda name, zone: ec2.asked.count((second, zone)) == 5 and name == second

    def hold_the_last_round(call, perform):
        if call.operation == "RunInstances" and len(ec2.asked) == 8:
            wait_for(lambda: seen_queued, 50)
        return perform()

    cloud.interfere = hold_the_last_round
    types = ["--instance-type", f"{first},{second}", "--max-cost", 1, "--wait", "10m"]
    command = cli.spawn(
        "launch", "--machines", 1, "--yes", *SCRIPT, *types, *ONE_ZONE, "--", "once"
    )
    wait_for(lambda: len(ec2.asked) >= 3 or command.poll())
    seen_queued.append(queued := cli.json("status"))
    assert (queued["state"], "no zone has the capacity" in queued["reason"]) == ("queued", True)
    said = command.communicate(timeout=300)[0]
    assert command.returncode == 0, said

    assert [name for name, _ in ec2.asked] == [first, second] * 5
    status, (instance,) = cli.json("status"), ec2.instances.values()
    assert (status["state"], status["instance_type"]) == ("succeeded", second)
    assert status["stages"]["queue"] > 2 + 3 + 4.5 + 6.75  # the pauses between the rounds
    # The limit is the cap at the dearer type's price, from the request that brought it.
    allowed = 3600 / status["hourly_usd"]
    assert status["hourly_usd"] == pytest.approx(2, abs=0.03)
    assert status["deadline"] - instance.created == pytest.approx(allowed, abs=10)
    assert b"%d" % status["deadline"] in base64.b64decode(instance.request["UserData"])
    paid = status["usd"] * allowed
    assert paid == pytest.approx(instance.ended - instance.created, abs=10)
    assert (status["usd"] < 0.2, cloud.leftovers()) == (True, [])


def test_the_plan_shows_each_type_with_its_own_price_and_limit(cli):
    options = ["--instance-type", "p5.48xlarge, p4d.24xlarge", "--machines", 2, "--max-cost", 90]
    types = cli.json("launch", "--dry-run", *options)["instance_types"]
    assert [each["instance_type"] for each in types] == ["p5.48xlarge", "p4d.24xlarge"]
    assert [round(each["hourly_usd"]) for each in types] == [110, 44]
    for each in types:
        assert each["limit"]["seconds"] * each["hourly_usd"] / 3600 == pytest.approx(90)
    (cli.folder / "imagenet18.yaml").write_text("instance-type: [p5.48xlarge, p4d.24xlarge]")
    lines = cli("launch", "--dry-run", *options[2:]).stdout.splitlines()
    rows = [re.split("  +", line) for line in lines if line.startswith(("p5.", "p4d."))]
    assert [(row[2], row[4:]) for row in rows] == [
        ("$110.10", ["49 min", "$90.00"]),
        ("$43.94", ["2 h 3 min", "$90.00"]),
    ]


def test_a_repeated_type_is_refused(cli):
    types = ["--instance-type", "p5.48xlarge", "--instance-type=p4d.24xlarge"]
    assert "to give several, write A,B" in cli.error("launch", "--dry-run", *types)


def test_a_type_that_cannot_work_is_left_out_and_the_next_brings_its_own_gpus(cli, dry_cloud):
    types = ["--instance-type", "p3.16xlarge,g4dn.xlarge,g4dn.12xlarge"]
    dry_cloud.ec2.has_capacity = lambda name, _: name == "g4dn.12xlarge"
    training = ["--machines", 2, "--data", "demo", "--yes", "--", "--device", "cpu"]
    _, said = run_hurried(cli, "launch", *types, *ONE_ZONE, *training)
    assert "p3.16xlarge is left out" in said
    assert [name for name, _ in dry_cloud.ec2.asked] == ["g4dn.xlarge", "g4dn.12xlarge"]
    assert record_of(cli, "imagenet-2")["gpus_per_machine"] == 4
    dry_cloud.ec2.has_capacity = lambda *_: True
    run_hurried(cli, "resume", "--yes")
    assert record_of(cli, "imagenet-2")["gpus_per_machine"] == 1


def test_a_wait_that_runs_out_has_cost_nothing(cli, dry_cloud):
    dry_cloud.ec2.has_capacity = lambda *_: False
    status, said = run_hurried(cli, *WAITING)
    assert (status, "a longer --wait" in said, dry_cloud.leftovers()) == (1, True, [])
    assert 5 < len(dry_cloud.ec2.asked) < 20  # an hour, on a clock that runs at 8 times each pause
    assert cli.json("status")["usd"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_at_any_moment_of_a_wait_leaves_nothing(cli, dry_cloud, number):
    capacity_from_request(dry_cloud, 3)
    hurried(cli, *WAITING).wait()
    made = [(call.name, call.occurrence) for call in dry_cloud.calls if call.caller == USER]
    first, last = (
        made.index((f"ec2:{name}", 1))
        for name in ("CreateSecurityGroup", "DescribeInstanceTopology")
    )
    for index, target in enumerate(made[first : last + 1]):
        cloud = Cloud(cli.folder / f"cloud-{index}")
        try:
            cloud.ec2.boots = False
            capacity_from_request(cloud, 3)
            laptop, started = cloud.sign_in(Cli(cli.folder / f"laptop-{index}")), []

            def interrupt(call, perform, target=target, started=started):
                try:
                    return perform()
                finally:
                    if (call.name, call.occurrence) == target:
                        os.kill(started[0].pid, number)

            cloud.interfere = interrupt
            started.append(hurried(laptop, *WAITING))
            assert started[0].wait() == (130 if number == signal.SIGINT else -number), target
            # No other command is run.
            wait_for(lambda cloud=cloud: cloud.leftovers() == [], 150 * (number == signal.SIGKILL))
            assert len(cloud.ec2.instances) in (0, 2), target
        finally:
            laptop.end_leftovers()
            cloud.close()


@pytest.mark.parametrize(
    ("operation", "losses", "is_used"),
    [("RunInstances", 5, True), ("DescribeInstances", 12, True), ("RunInstances", 9999, False)],
)
def test_replies_lost_as_the_fleet_comes_never_make_two(cli, dry_cloud, operation, losses, is_used):
    ec2, lost = dry_cloud.ec2, []
    capacity_from_request(dry_cloud, 2)

    def lose_replies(call, perform):
        answer = perform()
        if call.operation == operation and ec2.instances and len(lost) < losses:
            return lost.append(call)
        return answer

    dry_cloud.interfere = lose_replies
    _, said = run_hurried(cli, *WAITING)
    assert ("Waiting for SSH" in said, "came while AWS could not" in said) == (is_used, not is_used)
    assert (len(ec2.instances), dry_cloud.leftovers()) == (2, [])
    assert record_of(cli, "imagenet-2")["attempts"][0]["machines"] == 2  # so they are paid for


@pytest.mark.parametrize(("refusal", "fleets"), [("Unavailable", 1), ("RequestExpired", 0)])
def test_a_wait_outlasts_an_outage_but_not_its_credentials(cli, dry_cloud, refusal, fleets):
    ec2, refused = dry_cloud.ec2, []
    capacity_from_request(dry_cloud, 2)

    def refuse_for_a_while(call, perform):
        if call.service == "ec2" and ec2.asked and len(refused) < 14:
            refused.append(call)
            raise Refusal(refusal, status=503 if fleets else 400)
        return perform()

    dry_cloud.interfere = refuse_for_a_while
    _, said = run_hurried(cli, *WAITING)
    assert (len(ec2.tokens), "may still be running" in said) == (fleets, False)
    assert fleets or "RequestExpired" in said.partition("Error")[2]


def test_a_request_that_arrives_after_its_refusal_has_its_fleet_ended(cli, dry_cloud):
    """EC2 carries out the first round's request only once the second has brought a fleet."""
    ec2, delayed = dry_cloud.ec2, []

    def delay_the_first(call, perform):
        if call.operation == "RunInstances" and call.occurrence == 3:  # the first that is valid
            delayed.append(perform)
            raise Refusal("InsufficientInstanceCapacity", status=500)
        answer = perform()
        if call.operation == "RunInstances" and delayed:
            delayed.pop()()
        return answer

    dry_cloud.interfere = delay_the_first
    run_hurried(cli, *WAITING)
    *wanted, first, second = ec2.instances.values()
    assert max(first.ended, second.ended) < min(instance.ended for instance in wanted)
    operations = [call.operation for call in dry_cloud.calls]
    assert operations.index("TerminateInstances") < operations.index("DescribeInstanceTopology")


def test_a_wait_ends_when_its_run_is_purged_elsewhere(cli, dry_cloud):
    def purge(call, perform):
        if call.operation == "ListBucket" and dry_cloud.ec2.asked:
            bucket = f"imagenet18-{dry_cloud.account}-us-east-1"
            for key in dry_cloud.stored():
                dry_cloud.moto("s3").delete_object(Bucket=bucket, Key=key)
        return perform()

    capacity_from_request(dry_cloud, 2)
    dry_cloud.interfere = purge
    assert "stopped while it waited" in run_hurried(cli, *WAITING)[1]
    assert (dry_cloud.ec2.instances, dry_cloud.leftovers()) == ({}, [])


def test_another_computer_sees_a_wait_and_can_stop_it(cli, dry_cloud):
    dry_cloud.ec2.has_capacity = lambda *_: False
    command = cli.spawn(*launch("demo", "demo", 1, "--wait", "1h", *ONE_ZONE))
    wait_for(lambda: b'"queued"' in published(dry_cloud, "run.json") or command.poll())
    stopped = dry_cloud.sign_in(Cli(cli.folder / "elsewhere")).json("stop")
    assert (stopped["state"], command.wait(120)) == ("stopped", 1)
    assert dry_cloud.leftovers() == []


@pytest.mark.slow
def test_spot_recovery_waits_for_capacity_and_not_for_termination(cli, cloud):
    ec2 = cloud.ec2
    ec2.termination_seconds = 9999
    command = cli.spawn(*rented(1, "--spot", "--wait", "10m", *ONE_ZONE))
    wait_for(lambda: published(cloud, "ranks/0.json") or command.poll(), pause=0.3)
    capacity_from_request(cloud, 4)
    ec2.end(lost := ec2.alive()[0], "Server.SpotInstanceTermination")
    wait_for(lambda: b"in attempt 2" in published(cloud, "node-0.log") or command.poll(), pause=0.3)
    assert lost.state == "shutting-down"
    first, second = record_of(cli, "imagenet-1")["attempts"]
    assert second["stages"]["queue"] > 2 + 3
    # The wait has used none of the limit.
    limit, used = first["deadline"] - first["started"], first["paid_until"] - first["started"]
    assert second["deadline"] - second["started"] == pytest.approx(limit - used, abs=0.3 * used + 2)

    stopped = cli.json("stop")
    assert (stopped["fetched"], stopped["released"], ec2.alive()) == (True, True, [])
    command.communicate(timeout=120)
    assert len(cloud.leftovers()) == 2  # a security group for each attempt, both still in use
    ec2.termination_seconds = 0
    run_hurried(cli, "ls")
    assert cloud.leftovers() == []


@pytest.mark.parametrize("limit", ["quota", "reservation"])
def test_a_limit_that_ending_machines_still_hold_is_waited_out(cli, dry_cloud, limit):
    ec2, options = dry_cloud.ec2, []
    ec2.termination_seconds = 9999
    if limit == "quota":
        ec2.instance_limit = 2
    else:
        block(dry_cloud, 0, 0, ReservationType="default")
        options = ["--capacity-reservation", "cr-1"]
    run_hurried(cli, *launch("demo", "demo", 2, *options))

    def terminate_after_two_refusals(call, perform):
        ec2.termination_seconds = 9999 * (len(ec2.asked) < 3)
        return perform()

    dry_cloud.interfere = terminate_after_two_refusals
    _, said = run_hurried(cli, "resume", "--yes")
    assert "still shutting down" in said
    assert (len(ec2.instances), dry_cloud.leftovers()) == (4, [])


def test_down_waits_for_the_groups_and_the_next_launch_removes_those_left(cli, dry_cloud):
    ec2 = dry_cloud.ec2
    ec2.termination_seconds = 9999
    _, said = run_hurried(cli, *launch("demo", "demo", 2))
    assert ("may still be running" in said, len(dry_cloud.leftovers())) == (False, 2)
    status, said = run_hurried(cli, "down", "--all", "--yes")
    assert (status, "still in use" in said) == (0, True)
    ec2.termination_seconds = 0
    run_hurried(cli, *launch("demo", "demo", 1))
    assert dry_cloud.leftovers() == []


def test_each_zone_has_its_own_placement_group_and_a_reservation_none(cli, dry_cloud):
    ec2 = dry_cloud.ec2
    ec2.dry_zones = {"us-east-1a"}
    run_hurried(cli, *launch("demo", "demo", 2))
    block(dry_cloud, 0, 0, ReservationType="default", PlacementGroupArn="arn:theirs")
    run_hurried(cli, *launch("demo", "demo", 2, "--capacity-reservation", "cr-1"))
    assert [zone for _, zone in ec2.tokens] == ["us-east-1b", "us-east-1c"]
    assert ["Placement" in request for request, _ in ec2.tokens.values()] == [True, False]
    assert dry_cloud.leftovers() == []


def test_a_blocks_end_limits_the_run_and_its_time_is_not_charged_again(cli, dry_cloud):
    ends = block(dry_cloud, -600, 7200)["EndDate"].timestamp()
    options = ["--capacity-reservation", "cr-1", "--max-cost", 0.5]  # 20 minutes, on demand
    _, said = run_hurried(cli, *launch("demo", "demo", 2, *options))
    (attempt,) = record_of(cli, "imagenet-2")["attempts"]
    assert attempt["deadline"] == pytest.approx(ends - 1800, abs=1)
    assert (attempt["hourly_usd"] < 0.05, "Capacity Block's end" in said) == (True, True)
    block(dry_cloud, -600, 1830)
    status, said = run_hurried(cli, *launch("demo", "demo", 2, *options))
    assert (status, "30 minutes before its end" in said) == (2, True)


def test_a_block_that_has_not_started_is_waited_for(cli, dry_cloud):
    found = block(dry_cloud, 1790, 86_400, "scheduled")
    arguments = launch("demo", "demo", 2, "--capacity-reservation", "cr-1")
    status, said = run_hurried(cli, *arguments)
    assert (status, "give --wait 40m" in said) == (2, True)

    def start_later(call, perform):
        if len(calls(dry_cloud, "DescribeCapacityReservations")) > 5:
            found["State"] = "active"
        return perform()

    dry_cloud.interfere = start_later
    _, said = run_hurried(cli, arguments[0], "--wait", "40m", *arguments[1:])
    assert "Queued: g4dn.xlarge: cr-1 starts at" in said
    assert (len(dry_cloud.ec2.asked), len(dry_cloud.ec2.instances)) == (1, 2)
