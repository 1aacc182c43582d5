"""Makes one request for machines, which brings a whole fleet or none of it, and never two."""

import math
import time
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.record import RunRecord
from imagenet18.formats.transitions import Granted, Requested
from imagenet18.plan.options import seconds_in
from imagenet18.plan.plan import record_fields
from imagenet18.polling import poll
from imagenet18.providers.aws import requests, teardown
from imagenet18.providers.aws.account import UNANSWERED, Account, AwsError, tags_of
from imagenet18.providers.aws.config import ATTEMPT_TAG, ID_TAG, AwsHandle, Subnet, save_handle
from imagenet18.providers.aws.requests import FleetRequest, Keys, Request
from imagenet18.providers.base import Log, RunContext

Instance = dict[str, Any]
Rented = tuple[FleetRequest, list[Instance]]

NO_CAPACITY = (
    "InsufficientInstanceCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientVolumeCapacity",
    "ReservationCapacityExceeded",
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
TRANSIENT = (*_OUTCOME_UNKNOWN, "RequestLimitExceeded")
_NOT_YET = ("RequestLimitExceeded", "InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown")
_REQUEST_SECONDS = 90
_WAITING_REQUEST_SECONDS = 300  # with --wait. The limit runs meanwhile, so this cannot be long
_BOOT_SECONDS = 900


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


def rent(
    account: Account,
    fleet: FleetRequest,
    subnet: Subnet,
    keys: Keys,
    run: RunContext,
    number: int,
    log: Log,
) -> list[Instance]:
    """Returns running instances, with neighbours in the network next to each other."""
    if name := fleet.placement_group_name(subnet):
        exists = ["InvalidPlacementGroup.Duplicate"]
        account.call(
            "ec2", "CreatePlacementGroup", requests.placement_group(fleet, name), tolerate=exists
        )
    user_data = requests.user_data(keys, start_billing(fleet, run))
    groups = list(fleet.options.security_group) or [str(AwsHandle.of(run.record).group)]
    request = requests.run_instances(fleet, subnet, groups, user_data, number)
    seconds = _WAITING_REQUEST_SECONDS if seconds_in(fleet.options.wait) else _REQUEST_SECONDS
    ids = _request(account, request, run, seconds)
    run.apply(Granted())
    save_handle(run, zone=subnet.zone)
    log("Waiting for the machines to start")
    return _in_network_order(account, _wait_until_running(account, fleet, ids))


def start_billing(fleet: FleetRequest, run: RunContext) -> int:
    """Counts the attempt's cost and limit from now, at this type's price. Returns the deadline."""
    now, billing, budget = time.time(), fleet.plan.fleet.billing, fleet.plan.budget
    assert billing and budget
    block = fleet.resolved.capacity_block
    deadline = int(min(now + budget.seconds, block.ends if block else math.inf))
    attempt = Attempt(
        now,
        fleet.machines,
        billing.hourly_usd,
        deadline,
        upfront_usd=billing.upfront_usd if fleet.initialization_rate else 0,
        instance_type=fleet.resolved.instance.name,
        first_phase_gb=fleet.resolved.first_phase_gb,
    )
    run.apply(Requested(attempt, record_fields(fleet.plan)), required=True)
    return deadline


def _request(account: Account, request: Request, run: RunContext, seconds: float) -> list[str]:
    """Saves the request's token, and then repeats that very request until EC2 answers."""
    save_handle(run, required=True, token=request["ClientToken"], unanswered_since=time.time())
    in_doubt = False
    for spent in poll(10 * seconds):
        try:
            answer = account.call("ec2", "RunInstances", request, retry=False)
        except AwsError as error:
            in_doubt |= error.code in _OUTCOME_UNKNOWN
            transient = error.code in _NOT_YET or (
                _lacks_profile(error) and AwsHandle.of(run.record).grants
            )
            if spent < seconds and (transient or error.code in _OUTCOME_UNKNOWN):
                continue
            # Had an earlier try made a fleet, its token would have fetched it, not a refusal.
            is_certain = not in_doubt or error.code in NO_CAPACITY
            save_handle(run, unanswered_since=None if is_certain else time.time())
            raise
        ids = [instance["InstanceId"] for instance in answer["Instances"]]
        save_handle(run, instances=ids, unanswered_since=None)
        return ids
    raise Error("EC2 did not answer the request for machines")


def _lacks_profile(error: AwsError) -> bool:
    """Recognises EC2's answer while it does not know of a profile that IAM has just made."""
    return error.code == "InvalidParameterValue" and "profile" in error.message.lower()


def _wait_until_running(account: Account, fleet: FleetRequest, ids: list[str]) -> list[Instance]:
    needed = ["PrivateIpAddress"]
    if not fleet.options.private_ips:
        needed.append("PublicIpAddress")
    ready: list[Instance] = []
    for _ in poll(_BOOT_SECONDS, longest_pause=3):
        try:
            listed = account.instances({f"tag:{ID_TAG}": fleet.run_id})
        except AwsError as error:  # a fleet is too scarce to give up for one lost listing
            if error.code in TRANSIENT:
                continue
            raise
        # An earlier request that was held up on its way may have made a fleet after all.
        late = {
            i["InstanceId"]
            for i in listed
            if i["State"]["Name"] in ("pending", "running")
            and tags_of(i).get(ATTEMPT_TAG) == str(fleet.plan.attempt)
        }
        teardown.terminate(account, late - set(ids))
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
