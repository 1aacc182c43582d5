"""Shorthand for tests of the AWS provider."""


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
