"""The permissions that a user needs, and the role through which nodes reach a run's data."""

import json
import re
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import record
from imagenet18.polling import poll
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.config import ID_TAG, NODE_ROLE, AwsOptions
from imagenet18.providers.aws.requests import FleetRequest, Request, resource_name
from imagenet18.store.s3 import split_url

BUCKET_KEY_USE = "kms:Decrypt kms:GenerateDataKey"
_TRUST = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"Service": "ec2.amazonaws.com"},
            "Action": "sts:AssumeRole",
        }
    ],
}
_READ_AND_WRITE = ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
_DATASET_FILE = re.compile(r"(?i)(s3://.+)/[^/]*\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz)|parquet)")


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


def node_policy(fleet: FleetRequest) -> Request:
    """Returns what this run adds to the nodes' role: using its results, data and compile cache."""
    partition = fleet.resolved.partition

    def allow(actions: list[str], url: str, tail: str) -> list[Request]:
        bucket, prefix = split_url(url)
        pattern = prefix and re.sub(r"[*?$]", r"${\g<0>}", prefix[:-1]) + tail  # IAM's escapes
        return [
            {"Action": actions, "Resource": f"arn:{partition}:s3:::{bucket}/{pattern}*"},
            {
                "Action": ["s3:ListBucket"],
                "Resource": f"arn:{partition}:s3:::{bucket}",
                "Condition": {"StringLike": {"s3:prefix": f"{pattern}*"}},
            },
        ]

    statements = allow(_READ_AND_WRITE, fleet.output, "/")
    # The record tells the user's computer what to run, so no node may write it.
    bucket, prefix = split_url(fleet.output)
    own_record = f"arn:{partition}:s3:::{bucket}/{prefix}{record.FILE}"
    statements.append({"Effect": "Deny", "Action": ["s3:PutObject"], "Resource": own_record})
    source = fleet.plan.data_source
    if source and source.startswith("s3://"):
        # Resized copies stand beside class folders, as PREFIX-sz/160. A script's may be one file.
        for tail in ("",) if fleet.plan.workload.script else ("/", "-sz/"):
            statements += allow(["s3:GetObject"], source, tail)
    if store := fleet.plan.compile_store:
        objects, _listing = allow(["s3:GetObject", "s3:PutObject"], store, "/")
        statements.append(objects)
    for url in fleet.options.node_reads:
        statements += allow(["s3:GetObject"], source_folder(url), "/")
    for url in fleet.options.node_writes:  # packing deletes its receipts at the end
        statements += allow([*_READ_AND_WRITE, "s3:DeleteObject"], url, "/")
    if keys := list(fleet.resolved.bucket_keys):
        statements.append(
            {"Action": BUCKET_KEY_USE.split(), "Resource": keys, "Condition": via_service("s3")}
        )
    document = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | s for s in statements]}
    return {
        "RoleName": NODE_ROLE,
        "PolicyName": fleet.resource_name,
        "PolicyDocument": json.dumps(document, separators=(",", ":")),
    }


def source_folder(source: str) -> str:
    """Returns the prefix that packing reads. A file's is its folder, for the shards beside it."""
    found = _DATASET_FILE.fullmatch(source)
    return found[1] if found else source


def grant_node_access(account: Account, fleet: FleetRequest) -> None:
    """Adds this run's policy to the nodes' role, which is made first if it is missing."""
    profile, role = {"InstanceProfileName": NODE_ROLE}, {"RoleName": NODE_ROLE}
    found = account.call("iam", "GetInstanceProfile", profile, tolerate=["NoSuchEntity"])
    if not (found and found["InstanceProfile"]["Roles"]):
        exists = ["EntityAlreadyExists"]
        trust = json.dumps(_TRUST)
        account.call(
            "iam", "CreateRole", role | {"AssumeRolePolicyDocument": trust}, tolerate=exists
        )
        account.call("iam", "CreateInstanceProfile", profile, tolerate=exists)
        _call_iam(account, "AddRoleToInstanceProfile", ["LimitExceeded", *exists], profile | role)
    try:
        _call_iam(account, "PutRolePolicy", [], node_policy(fleet))
    except AwsError as error:
        if error.code != "LimitExceeded":
            raise
        fix = "`imagenet18 ls` clears those of ended runs; or give --instance-profile"
        raise Error(f"the role {NODE_ROLE} holds too many runs' policies", fix) from error


def revoke_node_access(account: Account, run_id: str) -> None:
    policy = {"RoleName": NODE_ROLE, "PolicyName": resource_name(run_id)}
    account.call("iam", "DeleteRolePolicy", policy, tolerate=["NoSuchEntity"])


def _call_iam(
    account: Account, operation: str, tolerate: list[str], request: dict[str, str]
) -> None:
    """Calls IAM, retrying while it does not yet know of what it has just made."""
    for spent in poll(60):
        try:
            account.call("iam", operation, request, tolerate=tolerate)
            return
        except AwsError as error:
            if error.code != "NoSuchEntity" or spent > 30:
                raise
