"""Reads a capacity reservation, and the times of a Capacity Block."""

import time
from typing import Any

from imagenet18.errors import Error
from imagenet18.providers.aws.account import Account, AwsError, tags_of
from imagenet18.providers.aws.config import CapacityBlock
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.text import local_time

NOT_STARTED = ("payment-pending", "pending", "scheduled")
_RECLAIM_SECONDS = 1800  # EC2 begins to terminate a block's instances this long before its end
_COUNT_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"


def describe(account: Account, name: str | None) -> dict[str, Any]:
    (found,) = account.describe(
        "DescribeCapacityReservations", "CapacityReservations", {}, CapacityReservationIds=[name]
    )
    return found


def free_instances(found: dict[str, Any]) -> int:
    """Until a reservation starts, its count is 0, and a tag says what it will be."""
    return int(
        tags_of(found).get(_COUNT_TAG, 0)
        if found["State"] in NOT_STARTED
        else found["AvailableInstanceCount"]
    )


def block_of(found: dict[str, Any], now: float) -> CapacityBlock | None:
    if found.get("ReservationType") != "capacity-block":
        return None
    starts, ends = found["StartDate"].timestamp(), found["EndDate"].timestamp() - _RECLAIM_SECONDS
    return CapacityBlock(starts, ends, ends - max(starts, now))


def not_started(account: Account, fleet: FleetRequest) -> AwsError | None:
    """Returns why the fleet's Capacity Block cannot be used yet. Raises if it never can."""
    if not (block := fleet.resolved.capacity_block):
        return None
    name = str(fleet.options.capacity_reservation)
    state = describe(account, name)["State"]
    if state in NOT_STARTED:
        return AwsError(name, state, f"{name} starts at {local_time(block.starts)}")
    if state != "active" or time.time() > block.ends - 60:
        raise Error(f"{name} is {state}, and its machines end at {local_time(block.ends)}")
    return None
