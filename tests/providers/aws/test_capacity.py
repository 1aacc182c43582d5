"""`imagenet18 capacity`: what it shows, what it recommends, and that it only reads."""

import json
import shlex
import subprocess
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from imagenet18.providers.aws import capacity, market
from imagenet18.providers.capacity import (
    Availability,
    CapacityReport,
    Demand,
    Market,
    VcpuQuota,
    best_choices,
)
from tests.rig.refusal import Refusal
from tests.support.hurried import run_hurried

P4, P5 = "p4d.24xlarge", "p5.48xlarge"
EAST, WEST = "us-east-1", "us-west-2"
ON_DEMAND, SPOT = "L-417A185B", "L-7212CCBC"
NEW_CALLS = (
    "DescribeCapacityBlockOfferings",
    "GetSpotPlacementScores",
    "DescribeAvailabilityZones",
)


def run(cli, *options, status=0):
    ended, said = run_hurried(cli, "capacity", *options)
    assert ended == status
    return said


def last_command(said):
    """The words that a shell makes of the last, indented lines."""
    pasted = said.rpartition(":\n")[2]
    echoed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {pasted}"], text=True)
    return echoed.splitlines()


def table_row(said, first):
    return next(" ".join(line.split()) for line in said.splitlines() if line.startswith(first))


@pytest.fixture
def cloud(dry_cloud):
    """The home region's quota is too low for 4 x p5, and the other's is enough."""
    markets = dry_cloud.markets
    markets.prices = {P4: 21.96, P5: 55.04, (WEST, P5): 56.5}
    markets.spot_prices = {
        (f"{EAST}{z}", P5): usd for z, usd in zip("abc", (20, 21, 23), strict=True)
    }
    markets.quotas = {(EAST, ON_DEMAND): 767, (WEST, ON_DEMAND): 768, (WEST, SPOT): 0}
    markets.scores = {P5: [(WEST, "usw2-az1", 9), (WEST, "usw2-az3", 5), (EAST, "use1-az6", 3)]}
    starts = [datetime(2030, 1, day, 11, 30, tzinfo=UTC) for day in (9, 8, 7, 6, 5)]
    markets.blocks = {(WEST, P5): [(f"{WEST}b", start, 30) for start in starts]}
    markets.regions_without_blocks = {EAST}
    return dry_cloud


def test_it_shows_each_region_ends_with_a_launch_and_only_reads(cli, cloud):
    data = "s3://my bucket/it's; here"
    options = ["--instance-type", f"{P5}, {P4}", "--machines", 4, "--max-hours", 30, "--data", data]
    said = run(cli, *options)
    zones = cloud.moto("ec2").describe_availability_zones()["AvailabilityZones"]
    scored = next(zone["ZoneName"] for zone in zones if zone["ZoneId"] == "use1-az6")
    assert table_row(said, EAST) == (
        f"{EAST} a,b,c,d,e,f $55.04 767 too low $23.00 10,000 enough 3 in {scored[-1]}"
    )
    assert table_row(said, WEST).startswith(
        f"{WEST} a,b,c,d $56.50 768 enough $0.20 0 too low 9 in"
    )
    assert table_row(said, P5) == f"{P5} {WEST}b 2030-01-05 11:30 2030-01-07 11:30 5,760 USD"
    assert "1 later offer" in said
    assert "Note" not in said
    assert max(map(len, said.splitlines())) <= 100
    launch = f"imagenet18 launch --region {WEST} --machines 4 --instance-type {P5},{P4} --wait 1h"
    assert last_command(said) == [*launch.split(), "--max-hours", "30", "--data", data]
    pasted = [*last_command(said)[1:-2], "--dry-run", "--json"]
    assert len(json.loads(run_hurried(cli, *pasted)[1])["instance_types"]) == 2

    document = json.loads(run(cli, *options, "--json"))
    assert (shlex.split(document["launch"]), document["quota_request"]) == (
        last_command(said),
        None,
    )
    west = document["offerings"][1]
    assert (west["instance_type"], west["region"], len(west["blocks"])) == (P5, WEST, 5)
    assert west["blocks"][0]["start"] == "2030-01-05T11:30:00+00:00"
    assert sorted(west["spot_scores"].values()) == [5, 9]
    assert (west["on_demand"]["quota"]["needed"], document["offerings"][0]["blocks"]) == (768, [])

    assert len(cloud.markets.scored) == 2, "each type is one question, however often it is asked"
    assert [c.name for c in cloud.calls if not c.operation.startswith(("Describe", "Get"))] == []


def test_with_no_quota_it_ends_with_the_smallest_request(cli, cloud):
    cloud.markets.quota = 0
    said = run(cli, "--max-hours", 5000)
    assert last_command(said)[2:] == shlex.split(
        "request-service-quota-increase --service-code ec2 "
        f"--quota-code {ON_DEMAND} --desired-value {16 * 96} --region {WEST}"
    )
    assert "at most 182 days" in said
    assert said.count("Note:") == 1
    assert max(map(len, said.splitlines())) <= 100


def test_a_policy_without_the_new_calls_loses_only_their_columns(cli, cloud):
    new = [f"ec2:{name}" for name in NEW_CALLS]
    cloud.policy["Statement"].append({"Effect": "Deny", "Action": new, "Resource": "*"})
    said = run(cli, "--instance-type", P5, "--machines", 4)
    cloud.denied.clear()
    assert table_row(said, WEST) == f"{WEST} a,b,c,d $56.50 768 enough $0.20 0 too low -"
    assert (said.count("Note:"), said.count("doctor --iam-policy")) == (2, 1)
    assert "No Capacity Block" not in said
    assert last_command(said)[:4] == ["imagenet18", "launch", "--region", WEST]


@pytest.mark.parametrize(
    ("operation", "code", "unknown"),
    [
        ("GetServiceQuota", "NoSuchResourceException", {"on_demand.quota", "spot.quota"}),
        ("DescribeInstanceTypeOfferings", "UnauthorizedOperation", {"zones"}),
        ("GetProducts", "AccessDeniedException", {"on_demand.usd_per_hour"}),
        ("DescribeSpotPriceHistory", "InternalError", {"spot.usd_per_hour"}),
        (NEW_CALLS[0], "CapacityBlockDescribeLimitExceeded", {"blocks"}),
        (NEW_CALLS[1], "MaxConfigLimitExceeded", {"spot_scores"}),
        (NEW_CALLS[2], "UnauthorizedOperation", set()),
    ],
)
def test_a_failed_look_up_blanks_only_its_own_field(cli, cloud, operation, code, unknown):
    def interfere(call, perform):
        if call.operation == operation:
            raise Refusal(code)
        return perform()

    cloud.interfere = interfere
    document = json.loads(
        run(cli, "--instance-type", P5, "--machines", 4, "--region", WEST, "--json")
    )
    (row,) = document["offerings"]
    row |= {f"{market}.{k}": v for market in ("on_demand", "spot") for k, v in row[market].items()}
    assert {key for key, value in row.items() if not value} == unknown
    (note,) = document["notes"]
    assert operation in note["note"]
    assert f"--region {WEST}" in document["launch"]


def test_a_type_outside_the_table_or_without_blocks_or_offered_nowhere(cli, cloud):
    types = "p3.16xlarge,g5.2xlarge"
    said = run(cli, "--instance-type", types, "--region", EAST, "--spot")
    assert "16 x g5.2xlarge, needing 128 vCPUs" in said
    assert (said.count("Note:"), "AWS retired P3" in said) == (1, True)
    assert last_command(said)[-5:] == ["--instance-type", "g5.2xlarge", "--wait", "1h", "--spot"]
    cloud.markets.regions_without_blocks.clear()
    assert "Note" not in run(cli, "--instance-type", "g5.2xlarge", "--region", EAST)
    said = run(cli, "--instance-type", "p4d.24xlarg", "--region", EAST, status=2)
    assert f"did you mean '{P4}'" in said


def test_a_region_that_does_not_answer_is_asked_no_more(cli, cloud):
    cloud.interfere = lambda call, perform: None if call.service == "ec2" else perform()
    assert f"Zones could not be read from {EAST}" in run(cli, "--region", EAST, status=1)
    assert {c.operation for c in cloud.calls} == {
        "GetCallerIdentity",
        "DescribeInstanceTypeOfferings",
    }


def test_no_credentials_and_bad_input_are_clear_errors(cli):
    assert "Fix: run `aws configure`" in run(cli, status=1)
    assert "commas between them" in run(cli, "--instance-type", "p5*,", status=2)
    assert "no time at all" in run(cli, "--max-hours", 0, status=2)


def test_scores_are_asked_for_ten_regions_at_a_time():
    asked = []
    account = SimpleNamespace(describe=lambda *_, RegionNames, **__: asked.append(RegionNames))
    rows = [row(region=f"region-{number}") for number in range(12)]
    capacity._with_scores(account, rows, 4, capacity._Lookups())
    assert list(map(len, asked)) == [10, 2]


def test_a_block_lasts_whole_days_and_then_whole_weeks():
    days = [capacity.block_hours(hours) / 24 for hours in (None, 0.5, 24, 25, 336, 337)]
    assert days == [1, 1, 1, 2, 14, 21]


def test_machines_in_a_block_use_no_quota():
    machine = {"InstanceType": P4, "CpuOptions": {"CoreCount": 48, "ThreadsPerCore": 2}}
    account = SimpleNamespace(
        call=lambda *_: {"Quota": {"Value": 96}},
        instances=lambda _: [machine, machine | {"InstanceLifecycle": "capacity-block"}],
    )
    assert market.read_quota(account, ON_DEMAND).used == 96


def row(name=P5, region=WEST, usd=50, free=(8, 8), score=1):
    """`free` is the quota on demand and for spot, of which the fleet needs 8."""
    on_demand, spot = (Market(usd, None if n is None else VcpuQuota(8, 2, n + 2, "")) for n in free)
    return Availability(name, region, ("a",), on_demand, spot, (), {"a": score})


@pytest.mark.parametrize(
    ("rows", "spot", "expected"),
    [
        ([row(usd=40), row(region=EAST)], False, [(P5, EAST, False)]),
        ([row(), row(region="cheap", usd=40)], False, [(P5, "cheap", False)]),
        ([row(P4, EAST), row(P4), row()], False, [(P5, WEST, False), (P4, WEST, False)]),
        ([row(free=(7, 8)), row(P4)], False, [(P4, WEST, False)]),
        ([row(free=(7, 8))], False, [(P5, WEST, True)]),
        ([row(free=(8, 7))], True, [(P5, WEST, False)]),
        ([row(region=EAST), row(score=9)], True, [(P5, WEST, True)]),
        ([row(usd=None), row(P4)], False, [(P4, WEST, False)]),
        ([row(free=(None, None)), row(P4)], False, [(P4, WEST, False)]),
        ([row(free=(7, 7))], False, []),
    ],
)
def test_the_best_choice_and_its_fallbacks(rows, spot, expected):
    found = best_choices(CapacityReport(rows, EAST, 24, []), Demand((P5, P4), 1, spot, None))
    assert [(each.row.instance_type, each.row.region, each.spot) for each in found] == expected
