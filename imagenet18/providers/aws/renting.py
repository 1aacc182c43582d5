"""Rents a whole fleet or none of it, and never two."""

import time
from contextlib import suppress
from typing import Any

from imagenet18.errors import Error
from imagenet18.providers.aws import requests, teardown
from imagenet18.providers.aws.account import UNANSWERED, Account, AwsError
from imagenet18.providers.aws.patience import patiently
from imagenet18.providers.aws.requests import Order, Request
from imagenet18.providers.aws.site import ID_TAG, Subnet
from imagenet18.providers.base import Ledger, Tell

Instance = dict[str, Any]

_ZONE_IS_DRY = (
    "InsufficientInstanceCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientVolumeCapacity",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
    "VolumeTypeNotAvailableInZone",
    "Server.InsufficientInstanceCapacity",
    "Server.SpotInstanceTermination",
)
_OUTCOME_UNKNOWN = (
    UNANSWERED,
    "InternalError",
    "InternalFailure",
    "ServiceUnavailable",
    "Unavailable",
    "500",
    "502",
    "503",
    "504",
)
_NOT_YET = ("RequestLimitExceeded", "InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown")
_OVER_QUOTA = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded")
_REQUEST_SECONDS = 90
_BOOT_SECONDS = 900


def rent(
    account: Account, order: Order, groups: list[str], user_data: str, run: Ledger, tell: Tell
) -> list[Instance]:
    """Running instances with addresses, neighbours in the network next to each other."""
    if order.wants_placement_group:
        request = requests.placement_group(order)
        account.call(
            "ec2", "CreatePlacementGroup", request, tolerate=["InvalidPlacementGroup.Duplicate"]
        )
    refusals = []
    for subnet in _zones_to_try(order, run.record.cloud.get("dry_zone")):
        tell(f"Asking for {order.machines} x {order.site.instance.name} in {subnet.zone}")
        try:
            ids = _request(account, requests.run_instances(order, subnet, groups, user_data), run)
            run.save(cloud=run.record.cloud | {"zone": subnet.zone})
            return _in_network_order(account, _wait_until_running(account, order, ids, tell))
        except AwsError as error:
            if error.code in _OVER_QUOTA:
                fix = "`imagenet18 doctor` names the quota to raise"
                raise Error(error.problem, fix) from error
            # Only a plain refusal proves that this zone has no fleet of ours.
            if error.code not in _ZONE_IS_DRY or run.record.cloud.get("unanswered_since"):
                raise
            refusals.append(f"{subnet.zone}: {error.message}")
            tell(refusals[-1])
            teardown.end_instances(account, run, tell)
    raise Error(
        "no zone has the capacity\n" + "\n".join(refusals),
        "try later, or with fewer --machines, another --instance-type or another --region",
    )


def _zones_to_try(order: Order, dry_zone: str | None) -> list[Subnet]:
    return sorted(order.site.subnets, key=lambda subnet: subnet.zone == dry_zone)


def _request(account: Account, request: Request, run: Ledger) -> list[str]:
    """The intent is saved first. From then on, only this very request is ever repeated."""

    def note(**notes: Any) -> None:
        run.save(cloud=run.record.cloud | notes)

    note(token=request["ClientToken"], unanswered_since=time.time())
    in_doubt = False
    for spent in patiently(10 * _REQUEST_SECONDS):
        try:
            answer = account.call("ec2", "RunInstances", request, retry=False)
        except AwsError as error:
            in_doubt |= error.code in _OUTCOME_UNKNOWN
            passing = error.code in _NOT_YET or (
                _lacks_profile(error) and run.record.cloud["grants"]
            )
            if spent < _REQUEST_SECONDS and (passing or error.code in _OUTCOME_UNKNOWN):
                continue
            # Had an earlier try made a fleet, its token would have fetched it, not a refusal.
            if not in_doubt or error.code in _ZONE_IS_DRY:
                note(unanswered_since=None)
            raise
        ids = [instance["InstanceId"] for instance in answer["Instances"]]
        note(instances=ids, unanswered_since=None)
        return ids
    raise Error("EC2 did not answer the request for machines")


def _lacks_profile(error: AwsError) -> bool:
    """As EC2 answers until it has heard of a profile that IAM has just made."""
    return error.code == "InvalidParameterValue" and "profile" in error.message.lower()


def _wait_until_running(
    account: Account, order: Order, ids: list[str], tell: Tell
) -> list[Instance]:
    needed = ["PrivateIpAddress"]
    if not order.options.private_ips:
        needed.append("PublicIpAddress")
    ready: list[Instance] = []
    tell("Waiting for the machines to start")
    for _ in patiently(_BOOT_SECONDS):
        listed = account.instances({f"tag:{ID_TAG}": order.run_id})
        ours = [instance for instance in listed if instance["InstanceId"] in ids]
        for instance in ours:
            if instance["State"]["Name"] not in ("pending", "running"):
                reason = instance.get("StateReason", {})
                message = reason.get("Message", "it ended as it started")
                raise AwsError(instance["InstanceId"], reason.get("Code", ""), message)
        ready = [i for i in ours if i["State"]["Name"] == "running" and all(map(i.get, needed))]
        if len(ready) == len(ids):
            return ready
    raise Error(
        f"only {len(ready)} of {len(ids)} machines started in {_BOOT_SECONDS // 60} minutes"
    )


def _in_network_order(account: Account, instances: list[Instance]) -> list[Instance]:
    """Each path runs from the top of the network down, so sorting them groups the neighbours."""
    paths = {}
    with suppress(AwsError):  # not every type, region or policy has it
        ids = [instance["InstanceId"] for instance in instances]
        found = account.describe("DescribeInstanceTopology", "Instances", {}, InstanceIds=ids)
        paths = {each["InstanceId"]: each.get("NetworkNodes", []) for each in found}
    return sorted(instances, key=lambda i: (paths.get(i["InstanceId"], []), i["AmiLaunchIndex"]))
