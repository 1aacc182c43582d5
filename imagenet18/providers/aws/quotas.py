"""Reads a region's vCPU quota for an instance type, and how much of it is in use."""

import re
from collections.abc import Collection
from typing import NamedTuple

from imagenet18.providers.aws.account import Account, tags_of
from imagenet18.providers.aws.config import ID_TAG

# By the letters that begin a type's name: the on-demand quota's code, and the spot quota's.
_CODES = {
    "p": ("L-417A185B", "L-7212CCBC"),
    **dict.fromkeys(("g", "gr", "vt"), ("L-DB2E81BA", "L-3819A6DF")),
    **dict.fromkeys((*"acdhimrtz", "im", "is"), ("L-1216C47A", "L-34B43A08")),
}


class Quota(NamedTuple):
    code: str
    allowed: int  # in vCPUs
    used: int


def quota_code(instance_type: str, spot: bool) -> str | None:
    codes = _CODES.get(re.split(r"[^a-z]", instance_type)[0])
    return codes[spot] if codes else None


def read_quota(account: Account, code: str, except_runs: Collection[str | None] = ()) -> Quota:
    """`except_runs` are the ids of runs whose machines do not count as in use."""
    request = {"ServiceCode": "ec2", "QuotaCode": code}
    allowed = account.call("service-quotas", "GetServiceQuota", request)["Quota"]["Value"]
    used = sum(
        each["CpuOptions"]["CoreCount"] * each["CpuOptions"]["ThreadsPerCore"]
        for each in account.instances({"instance-state-name": ["pending", "running"]})
        if quota_code(each["InstanceType"], each.get("InstanceLifecycle") == "spot") == code
        and each.get("InstanceLifecycle") != "capacity-block"  # which uses no vCPU quota
        and tags_of(each).get(ID_TAG, "") not in except_runs
    )
    return Quota(code, int(allowed), used)


def increase_command(quota: Quota, needed: int, region: str) -> str:
    return (
        "aws service-quotas request-service-quota-increase --service-code ec2 "
        f"--quota-code {quota.code} --desired-value {needed + quota.used} --region {region}"
    )
