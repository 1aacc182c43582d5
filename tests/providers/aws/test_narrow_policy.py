"""A company's policy that lacks the optional rights still launches, and each extra says so."""

import json

import pytest

from tests.support.aws import launch, narrow_policy, put_data
from tests.support.hurried import run_hurried
from tests.support.script import SCRIPT, rented, saved


@pytest.fixture
def narrowed(dry_cloud):
    narrow_policy(dry_cloud)
    yield
    dry_cloud.denied.clear()


@pytest.mark.slow
def test_a_run_waits_trains_and_keeps_but_is_not_taken_over(cli, cloud, narrowed):
    cloud.ec2.has_capacity = lambda *_: len(cloud.ec2.asked) > 1
    options = ["--data", put_data(cloud), "--wait", "5m", "--zone", "us-east-1a", "--keep", "10m"]
    done = cli(*rented(1, *options, "--json", "--", "once"))
    assert saved(json.loads(done.stdout))["data"] == {"one.csv": "1,2"}
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("Warning"))
    assert "KMS" in warning

    status, said = run_hurried(cli, "launch", "--on", "imagenet-1", *SCRIPT, "--max-cost", 1, "-y")
    assert (status, "--on must tag" in said, "doctor --iam-policy" in said) == (2, True, True)
    assert len(cloud.ec2.alive()) == 1
    assert (run_hurried(cli, "down", "--all", "--yes")[0], cloud.leftovers()) == (0, [])


def test_a_failed_boot_is_rolled_back_without_status_checks_or_consoles(cli, dry_cloud, narrowed):
    status, said = run_hurried(cli, *launch("demo", "demo", 2))
    notes = [line for line in said.splitlines() if line.startswith("Note:")]
    assert [sum(w in n for n in notes) for w in ("InstanceStatus", "ConsoleOutput")] == [1, 1]
    assert (status, "cannot reach" in said, dry_cloud.leftovers()) == (1, True, [])
