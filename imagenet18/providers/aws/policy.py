"""The IAM policy that the user needs. The tests refuse any call that it does not allow."""

from typing import Any

from imagenet18.providers.aws.config import ID_TAG, NODE_ROLE, AwsOptions
from imagenet18.store.s3 import split_url

BUCKET_KEY_USE = "kms:Decrypt kms:GenerateDataKey"


def iam_policy(options: AwsOptions) -> dict[str, Any]:
    """Returns the policy, narrowed if the options give a profile, groups or a bucket."""
    statements = [
        _allow("Look", _LOOK),
        _allow("FindTheImage", "ssm:GetParameter", "arn:*:ssm:*::parameter/aws/service/*"),
        _allow("Create", "ec2:RunInstances ec2:CreatePlacementGroup"),
        _allow("TagAtBirth", "ec2:CreateTags", condition={"Null": {"ec2:CreateAction": "false"}}),
        _allow(
            "EndWhatWeTagged", "ec2:TerminateInstances ec2:DeletePlacementGroup", condition=_OURS
        ),
        _allow("UseWhatWeTagged", "ec2:CreateTags ec2:GetConsoleOutput", condition=_OURS),
        _allow("FirstSpotRequest", "iam:CreateServiceLinkedRole", condition=_FOR_SPOT),
        _allow("CheckKeys", _KEY_CHECKS),
        _allow("UseKeysForDisks", "kms:Decrypt kms:ReEncrypt*", condition=via_service("ec2")),
        _allow("GrantKeysToDisks", "kms:CreateGrant", condition=via_service("ec2") | _FOR_AWS),
        _allow("UseKeysForBuckets", BUCKET_KEY_USE, condition=via_service("s3")),
    ]
    if not options.security_group:
        statements.append(_allow("CreateGroups", "ec2:CreateSecurityGroup"))
        statements.append(_allow("ChangeOurGroups", _GROUP_CHANGES, condition=_OURS))
    role = f"arn:*:iam::*:role/{NODE_ROLE}"
    if options.instance_profile:
        statements.append(_allow("SeeTheProfile", "iam:GetInstanceProfile"))
        role = "arn:*:iam::*:role/*"  # a profile's name does not give its role's
    else:
        profile = f"arn:*:iam::*:instance-profile/{NODE_ROLE}"
        statements.append(_allow("KeepTheNodeRole", _ROLE_UPKEEP, role, profile))
    statements.append(_allow("HandItToNodes", "iam:PassRole", role, condition=_TO_EC2))

    results = [split_url(options.output)[0]] if options.output else []
    if not results:
        statements.append(_allow("CreateTheBucket", _BUCKET_SETUP, "arn:*:s3:::imagenet18-*"))
    statements.append(_allow("UseResults", _READ + _WRITE, *_buckets(*results, "imagenet18-*")))
    if options.data and options.data.startswith("s3://"):
        statements.append(_allow("ReadData", _READ, *_buckets(split_url(options.data)[0])))
    return {"Version": "2012-10-17", "Statement": statements}


def via_service(service: str) -> dict[str, Any]:
    """Returns the condition that a KMS key is used by that service, on the caller's behalf."""
    return {"StringLike": {"kms:ViaService": f"{service}.*.amazonaws.com"}}


def _allow(name: str, actions: str, *resources: str, condition: Any = None) -> dict[str, Any]:
    statement: dict[str, Any] = {
        "Sid": name,
        "Effect": "Allow",
        "Action": actions.split(),
        "Resource": list(resources) or "*",
    }
    return statement | {"Condition": condition} if condition else statement


def _buckets(*names: str) -> list[str]:
    return [f"arn:*:s3:::{name}{tail}" for name in names for tail in ("", "/*")]


_LOOK = """
    ec2:DescribeCapacityReservations ec2:DescribeImages ec2:DescribeInstances
    ec2:DescribeInstanceTopology ec2:DescribeInstanceTypeOfferings ec2:DescribeInstanceTypes
    ec2:DescribePlacementGroups ec2:DescribeRegions ec2:DescribeRouteTables
    ec2:DescribeSecurityGroups ec2:DescribeSpotPriceHistory ec2:DescribeSubnets
    ec2:DescribeCapacityBlockOfferings ec2:DescribeInstanceStatus ec2:GetSpotPlacementScores
    ec2:DescribeAvailabilityZones pricing:GetProducts
    servicequotas:GetServiceQuota sts:GetCallerIdentity
"""
# EBS needs the last two as well. The last is tried as a dry run, so it has no kms:ViaService; its
# answer is encrypted, and of no use without kms:Decrypt.
_KEY_CHECKS = "ec2:GetEbsDefaultKmsKeyId kms:DescribeKey kms:GenerateDataKeyWithoutPlaintext"
_GROUP_CHANGES = """
    ec2:AuthorizeSecurityGroupEgress ec2:AuthorizeSecurityGroupIngress
    ec2:RevokeSecurityGroupIngress ec2:DeleteSecurityGroup
"""
_ROLE_UPKEEP = """
    iam:GetInstanceProfile iam:CreateInstanceProfile iam:CreateRole iam:AddRoleToInstanceProfile
    iam:PutRolePolicy iam:DeleteRolePolicy
"""
_BUCKET_SETUP = "s3:CreateBucket s3:PutBucketPublicAccessBlock s3:PutLifecycleConfiguration"
_READ = "s3:ListBucket s3:GetObject s3:GetEncryptionConfiguration "
_WRITE = "s3:PutObject s3:AbortMultipartUpload s3:DeleteObject"
_OURS = {"Null": {f"aws:ResourceTag/{ID_TAG}": "false"}}
_FOR_SPOT = {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}}
_FOR_AWS = {"Bool": {"kms:GrantIsForAWSResource": "true"}}
_TO_EC2 = {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}}
