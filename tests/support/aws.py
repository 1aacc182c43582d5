"""Shorthand for tests of the AWS provider."""

import json

_OPTIONAL_STATEMENTS = ("UseWhatWeTagged", "CheckKeys", "UseKeys", "GrantKeys")
_OPTIONAL_ACTIONS = {
    "ec2:DescribeAvailabilityZones",
    "ec2:DescribeCapacityBlockOfferings",
    "ec2:DescribeInstanceStatus",
    "ec2:GetSpotPlacementScores",
    "s3:GetEncryptionConfiguration",
}


def launch(data, schedule, machines, *options):
    """The emulated machines have no GPU, and the user must say so like anyone else."""
    fleet = ["--instance-type", "g4dn.xlarge", "--machines", machines, "--yes"]
    return [
        "launch",
        *fleet,
        "--data",
        data,
        "--schedule",
        schedule,
        *options,
        "--",
        "--device",
        "cpu",
    ]


def published(cloud, name):
    s3 = cloud.moto("s3")
    for bucket in (each["Name"] for each in s3.list_buckets()["Buckets"]):
        for each in s3.list_objects_v2(Bucket=bucket).get("Contents", []):
            if each["Key"].endswith(f"/{name}"):
                return s3.get_object(Bucket=bucket, Key=each["Key"])["Body"].read()
    return b""


def record_of(cli, run):
    return json.loads((cli.home / "runs" / run / "run.json").read_text())


def calls(cloud, operation, since=0):
    return [call for call in cloud.calls[since:] if call.operation == operation]


def put_data(cloud):
    """Stores one file for a script to read, and returns its URL."""
    cloud.moto("s3").create_bucket(Bucket=f"data-{cloud.account}")
    cloud.moto("s3").put_object(Bucket=f"data-{cloud.account}", Key="d/one.csv", Body=b"1,2")
    return f"s3://data-{cloud.account}/d"


def narrow_policy(cloud):
    """Takes from the user every right that a launch can do without."""
    cloud.policy["Statement"] = [
        statement | {"Action": sorted(set(statement["Action"]) - _OPTIONAL_ACTIONS)}
        for statement in cloud.policy["Statement"]
        if not statement["Sid"].startswith(_OPTIONAL_STATEMENTS)
    ]
