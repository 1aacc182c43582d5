"""Looks up a machine's hourly price: from AWS if it answers, and else from the dated table."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.config import AwsOptions, ResolvedAwsConfig
from imagenet18.providers.aws.requests import disk_gb, initialization_rate

_GP3_USD_PER_GB_HOUR = 0.08 / 730
_FAST_DISK_USD_PER_HOUR = 625 * 0.04 / 730
_PUBLIC_ADDRESS_USD_PER_HOUR = 0.005
_SPOT_HEADROOM = 1.25  # spot prices drift, and never pass the on-demand price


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
    if not (rate := initialization_rate(resolved.instance, machines)):
        return 0
    return machines * resolved.image_gb * (0.0036 if rate > 200 else 0.0024)
