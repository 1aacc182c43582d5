"""The two things that runs share, each made once and kept: the bucket and the nodes' role."""

import json

from imagenet18.errors import Error
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.patience import patiently
from imagenet18.providers.aws.requests import Order
from imagenet18.providers.aws.site import NODE_ROLE, Site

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
_BLOCKS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
# An upload that a dying node left half-done is billed, and appears in no listing.
_DROP_UNFINISHED_UPLOADS = {
    "ID": "unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2},
}


def ensure_bucket(account: Account, site: Site) -> None:
    if site.bucket_exists:
        return
    bucket = {"Bucket": site.bucket}
    where = {"CreateBucketConfiguration": {"LocationConstraint": site.region}}
    request = bucket | ({} if site.region == "us-east-1" else where)
    account.call("s3", "CreateBucket", request, tolerate=["BucketAlreadyOwnedByYou"])
    private = dict.fromkeys(_BLOCKS, True)
    account.call("s3", "PutPublicAccessBlock", bucket | {"PublicAccessBlockConfiguration": private})
    rules = {"Rules": [_DROP_UNFINISHED_UPLOADS]}
    account.call(
        "s3", "PutBucketLifecycleConfiguration", bucket | {"LifecycleConfiguration": rules}
    )
    site.bucket_exists = True


def grant_node_access(account: Account, order: Order) -> None:
    """Makes the role if need be. It can do nothing but what its live runs have added to it."""
    profile, role = {"InstanceProfileName": NODE_ROLE}, {"RoleName": NODE_ROLE}
    found = account.call("iam", "GetInstanceProfile", profile, tolerate=["NoSuchEntity"])
    if not (found and found["InstanceProfile"]["Roles"]):
        exists = ["EntityAlreadyExists"]
        trust = json.dumps(_TRUST)
        account.call(
            "iam", "CreateRole", role | {"AssumeRolePolicyDocument": trust}, tolerate=exists
        )
        account.call("iam", "CreateInstanceProfile", profile, tolerate=exists)
        _soon(account, "AddRoleToInstanceProfile", ["LimitExceeded", *exists], profile | role)
    try:
        _soon(account, "PutRolePolicy", [], requests.node_policy(order))
    except AwsError as error:
        if error.code != "LimitExceeded":
            raise
        fix = "`imagenet18 ls` clears those of ended runs; or give --instance-profile"
        raise Error(f"the role {NODE_ROLE} holds too many runs' policies", fix) from error


def revoke_node_access(account: Account, run_id: str) -> None:
    policy = {"RoleName": NODE_ROLE, "PolicyName": requests.resource_name(run_id)}
    account.call("iam", "DeleteRolePolicy", policy, tolerate=["NoSuchEntity"])


def _soon(account: Account, operation: str, tolerate: list[str], request: dict[str, str]) -> None:
    """IAM may not know yet of what it has just made."""
    for spent in patiently(60):
        try:
            account.call("iam", operation, request, tolerate=tolerate)
            return
        except AwsError as error:
            if error.code != "NoSuchEntity" or spent > 30:
                raise
