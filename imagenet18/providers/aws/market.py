"""What machines cost, and how many the account may have: prices, quotas and reservations."""

import json
import re
import time
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.providers.aws.account import Account, AwsError, tags_of
from imagenet18.providers.aws.config import ID_TAG, AwsOptions, CapacityBlock, ResolvedAwsConfig
from imagenet18.providers.aws.requests import FleetRequest, disk_gb, initialization_rate
from imagenet18.text import local_time

_GP3_USD_PER_GB_HOUR = 0.08 / 730
_FAST_DISK_USD_PER_HOUR = 625 * 0.04 / 730
_PUBLIC_ADDRESS_USD_PER_HOUR = 0.005
_SPOT_HEADROOM = 1.25  # spot prices drift, and never pass the on-demand price
# By the letters that begin a type's name: the on-demand quota's code, and the spot quota's.
_CODES = {
    "p": ("L-417A185B", "L-7212CCBC"),
    **dict.fromkeys(("g", "gr", "vt"), ("L-DB2E81BA", "L-3819A6DF")),
    **dict.fromkeys((*"acdhimrtz", "im", "is"), ("L-1216C47A", "L-34B43A08")),
}
NOT_STARTED = ("payment-pending", "pending", "scheduled")
_RECLAIM_SECONDS = 1800  # EC2 begins to terminate a block's instances this long before its end
_COUNT_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"


def quote(account: Account, options: AwsOptions, resolved: ResolvedAwsConfig) -> dict[str, Any]:
    """Returns today's prices, as fields of ResolvedAwsConfig."""
    instance, zones = resolved.instance, {each.zone for each in resolved.subnets if resolved.vpc}
    live = on_demand_price(account, instance.name)
    return {
        "instance": replace(instance, usd_per_hour=live or instance.usd_per_hour),
        "priced_live": bool(live),
        "spot_usd_per_hour": spot_price(account, instance.name, zones) if options.spot else None,
    }


def on_demand_price(account: Account, instance_type: str) -> float | None:
    with ignoring(AwsError):
        return listed_price(account, instance_type)
    return None


def listed_price(account: Account, instance_type: str) -> float | None:
    """Returns the price on demand, or None if AWS lists none. Raises if it cannot be asked."""
    terms = {
        "instanceType": instance_type,
        "regionCode": account.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
    }
    filters = [{"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms.items()]
    answer = account.call(
        "pricing",
        "GetProducts",
        {"ServiceCode": "AmazonEC2", "Filters": filters},
        region="us-east-1",
    )
    with ignoring(KeyError, ValueError):
        prices = [
            float(dimension["pricePerUnit"]["USD"])
            for product in answer["PriceList"]
            for offer in json.loads(product)["terms"]["OnDemand"].values()
            for dimension in offer["priceDimensions"].values()
        ]
        return max(prices) or None  # a Capacity Block's row has a price of zero
    return None


def spot_price(account: Account, instance_type: str, zones: set[str]) -> float | None:
    """Returns the highest price among the zones, since the fleet may be put in any."""
    with ignoring(AwsError, ValueError):
        by_zone = spot_prices(account, instance_type)
        return max(usd for zone, usd in by_zone.items() if not zones or zone in zones)
    return None


def spot_prices(account: Account, instance_type: str) -> dict[str, float]:
    """Returns each zone's present price."""
    history = account.describe(
        "DescribeSpotPriceHistory",
        "SpotPriceHistory",
        {},
        InstanceTypes=[instance_type],
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.now(UTC),
    )
    history.sort(key=lambda change: change["Timestamp"])
    return {change["AvailabilityZone"]: float(change["SpotPrice"]) for change in history}


def hourly(options: AwsOptions, resolved: ResolvedAwsConfig) -> tuple[float, float] | None:
    """Returns one machine's expected and highest price, with its disk and address."""
    on_demand = resolved.instance.usd_per_hour
    spot = resolved.spot_usd_per_hour if options.spot else None
    if resolved.capacity_block:  # it was paid for when it was bought
        expected = 0.0
    elif not (expected := spot or on_demand or 0):
        return None
    ceiling = min(expected * _SPOT_HEADROOM, on_demand or float("inf")) if spot else expected
    extras = disk_gb(options, resolved) * _GP3_USD_PER_GB_HOUR
    if resolved.data_gb and not resolved.instance.store_gb:
        extras += _FAST_DISK_USD_PER_HOUR
    if not options.private_ips:
        extras += _PUBLIC_ADDRESS_USD_PER_HOUR
    return expected + extras, max(expected, ceiling) + extras


def initialization_usd(resolved: ResolvedAwsConfig, machines: int) -> float:
    """Returns the most that a fleet pays for its initialization rate: as if the image were full."""
    rate = initialization_rate(resolved.instance, machines)
    if not rate:
        return 0
    return machines * resolved.image_gb * (0.0036 if rate > 200 else 0.0024)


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


def describe_reservation(account: Account, name: str | None) -> dict[str, Any]:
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
    block = fleet.resolved.capacity_block
    if not block:
        return None
    name = str(fleet.options.capacity_reservation)
    state = describe_reservation(account, name)["State"]
    if state in NOT_STARTED:
        return AwsError(name, state, f"{name} starts at {local_time(block.starts)}")
    if state != "active" or time.time() > block.ends - 60:
        raise Error(f"{name} is {state}, and its machines end at {local_time(block.ends)}")
    return None
