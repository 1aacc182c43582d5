import base64
import json
import os
import pty
from datetime import UTC, datetime, timedelta

import pytest

from imagenet18.providers.aws.account import owner_of
from imagenet18.providers.aws.config import AwsOptions
from imagenet18.providers.aws.iam import iam_policy
from tests.rig.ec2 import IMAGE
from tests.support.aws import launch
from tests.support.hurried import hurried

SMALL = ["--instance-type", "g4dn.xlarge", "--machines", 2]


def failures(cli, *options):
    checks = cli.json("doctor", *options, status=2)["checks"]
    return {c["check"]: f"{c['detail']} {c['fix']}" for c in checks if c["level"] == "failure"}


@pytest.mark.slow
def test_all_failures_come_together_each_with_its_fix_and_nothing_is_made(cli, dry_cloud):
    dry_cloud.markets.quota = 0
    dry_cloud.moto("s3").create_bucket(Bucket="data-" + dry_cloud.account)
    options = [
        *SMALL,
        "--data",
        f"s3://data-{dry_cloud.account}/x",
        "--ami",
        "ami-1",
        "--subnet",
        "subnet-1",
    ]
    found = failures(cli, *options, "--output", "s3://imagenet18-absent")
    assert set(found) == {"quota", "image", "subnet", "data", "bucket"}
    assert "--quota-code L-DB2E81BA --desired-value 8" in found["quota"]
    assert "data prepare" in found["data"]
    assert "quota: 8 vCPUs needed" in cli.error("launch", *options, "--yes")
    assert not [c for c in dry_cloud.calls if c.operation.startswith(("Create", "Put", "Run"))]


@pytest.mark.slow
def test_the_retired_default_is_swapped_only_by_a_person(cli, dry_cloud):
    assert "--instance-type p4d.24xlarge" in cli.error("launch", "--data", "demo", "--yes")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\nn\n")
    asked = cli("launch", "--data", "demo", stdin=terminal, input=None, status=2).stderr
    assert "Rent 16 x p4d.24xlarge, for at most $" in asked
    assert not dry_cloud.ec2.instances


def test_with_no_terminal_and_no_yes_nothing_is_rented(cli, dry_cloud):
    assert "add --yes" in cli.error("launch", *SMALL, "--data", "demo")
    assert not dry_cloud.ec2.instances


def test_a_v100_needs_an_image_and_a_launch_needs_data(cli, dry_cloud):
    found = failures(cli, "--instance-type", "p3dn.24xlarge")
    assert set(found) == {"image", "data"}
    assert "--ami" in found["image"]


def test_missing_credentials_are_one_failure(cli):
    assert set(failures(cli, *SMALL, "--data", "demo")) == {"credentials"}


@pytest.mark.slow
def test_a_company_account_launches_with_what_it_brings(cli, dry_cloud):
    ec2, iam, bucket = dry_cloud.moto("ec2"), dry_cloud.moto("iam"), f"theirs-{dry_cloud.account}"
    dry_cloud.moto("s3").create_bucket(Bucket=bucket)
    iam.create_role(RoleName="theirs", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="theirs")
    iam.add_role_to_instance_profile(InstanceProfileName="theirs", RoleName="theirs")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24", AvailabilityZone="us-east-1a")[
        "Subnet"
    ]["SubnetId"]
    group = ec2.create_security_group(GroupName="theirs", Description="x", VpcId=vpc)["GroupId"]
    brought = {"instance_profile": "theirs", "output": f"s3://{bucket}/out"}
    dry_cloud.policy = iam_policy(AwsOptions(**brought, security_group=(group,)))
    allowed = {
        action for statement in dry_cloud.policy["Statement"] for action in statement["Action"]
    }
    assert not allowed & {
        "iam:CreateRole",
        "iam:PutRolePolicy",
        "ec2:CreateSecurityGroup",
        "s3:CreateBucket",
    }
    options = [
        "--instance-type",
        "p4d.24xlarge",
        "--machines",
        2,
        "--data",
        "demo",
        "--private-ips",
    ]
    options += [
        "--efa",
        "all",
        "--subnet",
        subnet,
        "--security-group",
        group,
        "--tag",
        "team=vision",
    ]
    options += ["--instance-profile", "theirs", "--output", brought["output"], "--ami", IMAGE]

    found = failures(cli, *options)
    assert "no route to S3" in found["subnet"]
    assert "from the group itself" in found["firewall"]
    rule = {
        "GroupId": group,
        "IpPermissions": [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}],
    }
    ec2.authorize_security_group_ingress(**rule)
    assert "to the group itself" in failures(cli, *options)["firewall"]
    ec2.authorize_security_group_egress(**rule)
    table = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"][
        0
    ]
    nat = ec2.create_nat_gateway(SubnetId=subnet, ConnectivityType="private")["NatGateway"][
        "NatGatewayId"
    ]
    ec2.create_route(
        RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", NatGatewayId=nat
    )

    hurried(cli, "launch", *options, "--yes").wait()
    request = next(iter(dry_cloud.ec2.instances.values())).request
    assert [each["InterfaceType"] for each in request["NetworkInterfaces"]] == [
        "interface",
        *["efa-only"] * 4,
    ]
    assert {"Key": "team", "Value": "vision"} in request["TagSpecifications"][0]["Tags"]
    assert dry_cloud.leftovers() == []
    assert ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"]


def test_the_dry_run_shows_the_request_that_is_sent_and_no_secret(cli, dry_cloud):
    block = {"State": "active", "InstanceType": "g4dn.xlarge", "AvailableInstanceCount": 2}
    dry_cloud.ec2.reservations["cr-1"] = block | {
        "AvailabilityZone": "us-east-1c",
        "ReservationType": "capacity-block",
        "StartDate": datetime.now(UTC),
        "EndDate": datetime.now(UTC) + timedelta(days=1),
    }
    for extra in (["--spot"], ["--capacity-reservation", "cr-1"]):
        hurried(cli, *launch("demo", "demo", 2, *extra)).wait()
    spot, _, block, _ = (each.request for each in dry_cloud.ec2.instances.values())
    assert block["InstanceMarketOptions"] == {"MarketType": "capacity-block"}
    assert list(dry_cloud.ec2.tokens)[1][1] == "us-east-1c"
    assert spot["MetadataOptions"]["HttpTokens"] == "required"
    disk = {"VolumeType": "gp3", "VolumeSize": 105, "Encrypted": True, "DeleteOnTermination": True}
    assert spot["BlockDeviceMappings"][0]["Ebs"] == disk
    assert b"PRIVATE KEY" in base64.b64decode(spot["UserData"])

    calls = len(dry_cloud.calls)
    printed = cli(*launch("demo", "demo", 2, "--spot", "--dry-run", "--json")).stdout
    shown = json.loads(printed)["requests"][-1]["parameters"]
    assert (shown.keys(), len(dry_cloud.calls)) == (spot.keys(), calls)
    assert shown["InstanceMarketOptions"] == spot["InstanceMarketOptions"]
    for text in (printed, (cli.folder / "output.txt").read_text()):
        assert "PRIVATE KEY" not in text
        assert "secret-of" not in text


def test_the_estimate_takes_live_prices(cli, dry_cloud):
    assert cli.json("estimate", *SMALL)["hourly_usd"] == pytest.approx(2 * 0.75, abs=0.03)
    assert cli.json("estimate", *SMALL, "--spot")["hourly_usd"] == pytest.approx(2 * 0.2, abs=0.03)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--efa", "all"], "needs --private-ips"),
        (["--jump", "bastion"], "--ssh-cidr"),
        (["--tag", "imagenet18:owner=x"], "a key of your own"),
        (["--keep", "soon"], "such as 90s"),
        (["--max-cost", "1"], "allows 9 s"),
    ],
)
def test_options_that_cannot_work_are_refused_offline(cli, options, expected):
    assert expected in cli.error("launch", "--dry-run", *options)


def test_a_cost_cap_sets_the_deadline_and_warns_if_it_is_short(cli):
    plan = cli.json("launch", "--dry-run", "--max-cost", 100, "--max-hours", 9)
    assert plan["limit"]["seconds"] * plan["hourly_usd"] / 3600 == pytest.approx(100)
    assert any("--max-cost will not reach the end" in note for note in plan["notes"])


@pytest.mark.parametrize(
    ("arn", "owner"),
    [
        ("arn:aws:iam::1:root", "root"),
        (
            "arn:aws:sts::1:assumed-role/SSO_Dev_0123456789abcdef/a@example.com",
            "assumed-role/SSO_Dev_0123456789abcdef/a@example.com",
        ),
        ("arn:aws:sts::1:assumed-role/Dev/botocore-session-1798000000", "assumed-role/Dev/login"),
    ],
)
def test_the_owner_is_the_same_at_every_login(arn, owner):
    assert owner_of(arn, "login") == owner
