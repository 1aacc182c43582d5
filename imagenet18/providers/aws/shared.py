"""Makes the two things that runs share and keep: the bucket and the nodes' role."""

import json

from imagenet18.errors import Error
from imagenet18.polling import poll
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.config import NODE_ROLE
from imagenet18.providers.aws.requests import FleetRequest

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


def create_bucket(account: Account, name: str) -> None:
    bucket = {"Bucket": name}
    where = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
    request = bucket | ({} if account.region == "us-east-1" else where)
    account.call("s3", "CreateBucket", request, tolerate=["BucketAlreadyOwnedByYou"])
    private = dict.fromkeys(_BLOCKS, True)
    account.call("s3", "PutPublicAccessBlock", bucket | {"PublicAccessBlockConfiguration": private})
    rules = {"Rules": [_DROP_UNFINISHED_UPLOADS]}
    account.call(
        "s3", "PutBucketLifecycleConfiguration", bucket | {"LifecycleConfiguration": rules}
    )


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
        _call_iam(account, "PutRolePolicy", [], requests.node_policy(fleet))
    except AwsError as error:
        if error.code != "LimitExceeded":
            raise
        fix = "`imagenet18 ls` clears those of ended runs; or give --instance-profile"
        raise Error(f"the role {NODE_ROLE} holds too many runs' policies", fix) from error


def revoke_node_access(account: Account, run_id: str) -> None:
    policy = {"RoleName": NODE_ROLE, "PolicyName": requests.resource_name(run_id)}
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
