"""Rents a whole fleet or none of it, and never two."""

import time
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats.record import RunRecord
from imagenet18.polling import poll
from imagenet18.providers.aws import access, requests, teardown
from imagenet18.providers.aws.account import UNANSWERED, Account, AwsError
from imagenet18.providers.aws.config import ID_TAG, AwsHandle, save_handle
from imagenet18.providers.aws.requests import FleetRequest, Request
from imagenet18.providers.base import Log, RunContext

Instance = dict[str, Any]

_NO_CAPACITY = (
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


def held_instances(account: Account, record: RunRecord) -> list[Instance]:
    """Returns the last attempt's fleet, if all of it is being held for this one."""
    if time.time() >= AwsHandle.of(record).held_until or len(record.nodes) != record.machines:
        return []
    filters = {f"tag:{ID_TAG}": record.id, "instance-state-name": "running"}
    running = {instance["InstanceId"]: instance for instance in account.instances(filters)}
    held = [running[node.instance_id] for node in record.nodes if node.instance_id in running]
    return held if len(held) == len(record.nodes) else []


def ended_instances(account: Account, record: RunRecord) -> dict[str, str]:
    """Returns the id of each instance that has ended, with the reason."""
    listed, ended = account.instances({f"tag:{ID_TAG}": record.id}), {}
    # Absence counts only once the fleet is too old to be merely not visible yet.
    if time.time() - record.attempts[-1].started > _BOOT_SECONDS:
        absent = set(AwsHandle.of(record).instances) - {each["InstanceId"] for each in listed}
        ended = dict.fromkeys(absent, "its machine no longer exists")
    for instance in listed:
        if instance["State"]["Name"] not in ("pending", "running"):
            reason = instance.get("StateReason", {}).get("Message", "no reason")
            ended[instance["InstanceId"]] = f"its machine ended: {reason}"
    return ended


def rent(account: Account, fleet: FleetRequest, run: RunContext, log: Log) -> list[Instance]:
    """Returns running instances, with neighbours in the network next to each other."""
    if run.record.attempt > 1:
        teardown.end_instances(account, run, log)
    if not (groups := list(fleet.options.security_group)):
        groups = [access.make_group(account, fleet)]
        save_handle(run, group=groups[0])
    save_handle(run, deadline=(deadline := int(run.record.attempts[-1].deadline or 0)))
    user_data = requests.user_data(access.make_keys(run.folder), deadline)
    if fleet.wants_placement_group:
        request = requests.placement_group(fleet)
        account.call(
            "ec2", "CreatePlacementGroup", request, tolerate=["InvalidPlacementGroup.Duplicate"]
        )
    refusals = []
    dry_zone = AwsHandle.of(run.record).dry_zone
    for subnet in sorted(fleet.resolved.subnets, key=lambda subnet: subnet.zone == dry_zone):
        log(f"Asking for {fleet.machines} x {fleet.resolved.instance.name} in {subnet.zone}")
        try:
            ids = _request(account, requests.run_instances(fleet, subnet, groups, user_data), run)
            save_handle(run, zone=subnet.zone)
            return _in_network_order(account, _wait_until_running(account, fleet, ids, log))
        except AwsError as error:
            if error.code in _OVER_QUOTA:
                fix = "`imagenet18 doctor` names the quota to raise"
                raise Error(error.problem, fix) from error
            # Only a plain refusal proves that this zone has no fleet of ours.
            if error.code not in _NO_CAPACITY or AwsHandle.of(run.record).unanswered_since:
                raise
            refusals.append(f"{subnet.zone}: {error.message}")
            log(refusals[-1])
            teardown.end_instances(account, run, log)
    raise Error(
        "no zone has the capacity\n" + "\n".join(refusals),
        "try later, or with fewer --machines, another --instance-type or another --region",
    )


def _request(account: Account, request: Request, run: RunContext) -> list[str]:
    """Saves the request's token, and then repeats that very request until EC2 answers."""
    save_handle(run, required=True, token=request["ClientToken"], unanswered_since=time.time())
    in_doubt = False
    for spent in poll(10 * _REQUEST_SECONDS):
        try:
            answer = account.call("ec2", "RunInstances", request, retry=False)
        except AwsError as error:
            in_doubt |= error.code in _OUTCOME_UNKNOWN
            transient = error.code in _NOT_YET or (
                _lacks_profile(error) and AwsHandle.of(run.record).grants
            )
            if spent < _REQUEST_SECONDS and (transient or error.code in _OUTCOME_UNKNOWN):
                continue
            # Had an earlier try made a fleet, its token would have fetched it, not a refusal.
            if not in_doubt or error.code in _NO_CAPACITY:
                save_handle(run, unanswered_since=None)
            raise
        ids = [instance["InstanceId"] for instance in answer["Instances"]]
        save_handle(run, instances=ids, unanswered_since=None)
        return ids
    raise Error("EC2 did not answer the request for machines")


def _lacks_profile(error: AwsError) -> bool:
    """Recognises EC2's answer while it does not know of a profile that IAM has just made."""
    return error.code == "InvalidParameterValue" and "profile" in error.message.lower()


def _wait_until_running(
    account: Account, fleet: FleetRequest, ids: list[str], log: Log
) -> list[Instance]:
    needed = ["PrivateIpAddress"]
    if not fleet.options.private_ips:
        needed.append("PublicIpAddress")
    ready: list[Instance] = []
    log("Waiting for the machines to start")
    for _ in poll(_BOOT_SECONDS):
        listed = account.instances({f"tag:{ID_TAG}": fleet.run_id})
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
    """Sorts by each instance's path from the top of the network, which groups the neighbours."""
    paths = {}
    with ignoring(AwsError):  # not every type, region or policy has it
        ids = [instance["InstanceId"] for instance in instances]
        found = account.describe("DescribeInstanceTopology", "Instances", {}, InstanceIds=ids)
        paths = {each["InstanceId"]: each.get("NetworkNodes", []) for each in found}
    return sorted(instances, key=lambda i: (paths.get(i["InstanceId"], []), i["AmiLaunchIndex"]))
