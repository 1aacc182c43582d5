"""Accounts whose disks or buckets are encrypted with KMS keys of their own."""

import json

import pytest

from imagenet18.providers.aws.config import OUTPUT_TAG, AwsOptions
from imagenet18.providers.aws.iam import iam_policy
from tests.support.as_node import succeeds, when_rented
from tests.support.hurried import run_hurried
from tests.support.script import rented


def finding(cli, *options):
    _, text = run_hurried(
        cli, "doctor", "--json", *(w for w in rented(1, *options)[1:] if w != "--yes")
    )
    checks = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]["checks"]
    return next(each for each in checks if each["check"] == "encryption")


def withhold(cloud, action):
    cloud.policy["Statement"].append({"Effect": "Deny", "Action": action, "Resource": "*"})


def bucket_with_key(cloud, prefix, key_name):
    cloud.moto("s3").create_bucket(Bucket=(bucket := f"{prefix}-{cloud.account}"))
    cloud.moto("s3").put_object(Bucket=bucket, Key="d/one.csv", Body=b"1,2")
    cloud.kms.encrypt_bucket(bucket, key_name)
    return bucket


def test_the_printed_policy_serves_customer_keys_for_disks_data_and_results(cli, dry_cloud):
    kms = dry_cloud.kms
    kms.ebs_key, data_key, results_key = map(kms.create_key, ("alias/a", "alias/b", "alias/c"))
    data = bucket_with_key(dry_cloud, "data", data_key.alias)
    results = bucket_with_key(dry_cloud, "imagenet18-ours", results_key.arn)

    def use_s3(s3, instance):
        tags = {t["Key"]: t["Value"] for t in instance.request["TagSpecifications"][0]["Tags"]}
        result = {"Bucket": results, "Key": tags[OUTPUT_TAG].split("/", 3)[3] + "/x"}
        via = {"kms:ViaService": "s3.us-east-1.amazonaws.com"}
        return [
            succeeds(s3.get_object, Bucket=data, Key="d/one.csv"),
            succeeds(s3.put_object, **result) and succeeds(s3.get_object, **result),
            dry_cloud.permits(instance.id, [("kms:Decrypt", kms.ebs_key.arn)], via),
            dry_cloud.permits(instance.id, [("kms:Decrypt", data_key.arn)], {}),
        ]

    answers = when_rented(dry_cloud, use_s3)
    options = ["--data", f"s3://{data}/d", "--output", f"s3://{results}"]
    assert "Warning" not in run_hurried(cli, *rented(1, *options))[1]
    assert answers == [[True, True, False, False]]
    found = finding(cli, *options)
    assert found["level"] == "ok"
    assert all(key.arn in found["detail"] for key in kms.keys)


@pytest.mark.parametrize("withheld", ["kms:DescribeKey", "s3:GetEncryptionConfiguration"])
def test_nodes_can_use_a_key_that_the_user_cannot_look_up(cli, dry_cloud, withheld):
    data = bucket_with_key(dry_cloud, "data", dry_cloud.kms.create_key("alias/data").alias)
    withhold(dry_cloud, withheld)
    answers = when_rented(
        dry_cloud, lambda s3, _: succeeds(s3.get_object, Bucket=data, Key="d/one.csv")
    )
    run_hurried(cli, *rented(1, "--data", f"s3://{data}/d"))
    assert answers == [True]
    dry_cloud.denied.clear()


def test_a_caller_who_may_not_use_the_disks_key_is_warned_before_renting(cli, dry_cloud):
    key = dry_cloud.kms.ebs_key = dry_cloud.kms.create_key("alias/disks")
    withhold(dry_cloud, "kms:Generate*")
    _, text = run_hurried(cli, *rented(1))
    assert [each.reason for each in dry_cloud.ec2.instances.values()] == ["Client.InternalError"]
    assert 0 < text.find(f"Warning: you may lack the right to use {key.arn}") < text.find("Renting")
    dry_cloud.denied.clear()


def test_a_disabled_key_stops_a_launch_and_one_of_awss_own_needs_nothing(cli, dry_cloud):
    key = dry_cloud.kms.ebs_key = dry_cloud.kms.create_key("alias/disks")
    key.state = "PendingDeletion"
    status, text = run_hurried(cli, *rented(1))
    assert (status, dry_cloud.ec2.instances) == (2, {})
    assert f"{key.arn}, the key of new disks, is PendingDeletion" in text

    dry_cloud.kms.ebs_key = dry_cloud.kms.create_key("alias/aws/ebs")
    data = bucket_with_key(dry_cloud, "data", dry_cloud.kms.create_key("alias/aws/s3").arn)
    assert finding(cli, "--data", f"s3://{data}/d")["detail"] == "no customer managed keys"


def test_the_printed_policy_fits_in_a_managed_policy_and_says_so(cli):
    assert "as a managed policy" in run_hurried(cli, "doctor", "--iam-policy")[1]
    longest = {"data": f"s3://{'d' * 63}"}
    for options in (longest, longest | {"output": f"s3://{'o' * 63}"}):
        assert len(json.dumps(iam_policy(AwsOptions(**options)), separators=(",", ":"))) <= 6144
