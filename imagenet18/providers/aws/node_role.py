"""The nodes' role, which runs share, and the policy that each run adds to it."""

import json
import re

from imagenet18.errors import Error
from imagenet18.formats import record
from imagenet18.polling import poll
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.config import NODE_ROLE
from imagenet18.providers.aws.policy import BUCKET_KEY_USE, via_service
from imagenet18.providers.aws.requests import FleetRequest, Request, resource_name
from imagenet18.store.s3 import split_url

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
    if (source := fleet.plan.data_source) and source.startswith("s3://"):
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
