"""What a machine costs an hour, from AWS where it will say and from the dated table where not."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from imagenet18.plan.options import Options
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.requests import disk_gb
from imagenet18.providers.aws.site import Site

_GP3_USD_PER_GB_HOUR = 0.08 / 730
_FAST_DISK_USD_PER_HOUR = 625 * 0.04 / 730
_PUBLIC_ADDRESS_USD_PER_HOUR = 0.005
_SPOT_HEADROOM = 1.25  # spot prices drift, and never pass the on-demand price


def quote(account: Account, options: Options, site: Site, zones: set[str] | None = None) -> None:
    if live := on_demand_price(account, site.instance.name):
        site.instance = replace(site.instance, usd_per_hour=live)
        site.priced_live = True
    if options.spot:
        site.spot_usd_per_hour = spot_price(account, site.instance.name, zones)


def on_demand_price(account: Account, instance_type: str) -> float | None:
    terms = {
        "instanceType": instance_type,
        "regionCode": account.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
    }
    filters = [{"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms.items()]
    with suppress(AwsError, KeyError, ValueError):
        answer = account.call(
            "pricing",
            "GetProducts",
            {"ServiceCode": "AmazonEC2", "Filters": filters},
            region="us-east-1",
        )
        prices = [
            float(dimension["pricePerUnit"]["USD"])
            for product in answer["PriceList"]
            for offer in json.loads(product)["terms"]["OnDemand"].values()
            for dimension in offer["priceDimensions"].values()
        ]
        return max(prices) or None  # a Capacity Block's row has a price of zero
    return None


def spot_price(account: Account, instance_type: str, zones: set[str] | None = None) -> float | None:
    """In the dearest of the zones, since the fleet may land in any."""
    with suppress(AwsError, ValueError):
        history = account.describe(
            "DescribeSpotPriceHistory",
            "SpotPriceHistory",
            {},
            InstanceTypes=[instance_type],
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),
        )
        return max(
            float(h["SpotPrice"]) for h in history if not zones or h["AvailabilityZone"] in zones
        )
    return None


def hourly(options: Options, site: Site) -> tuple[float, float] | None:
    """One machine's expected price and the most that it may be, with its disk and address."""
    on_demand = site.instance.usd_per_hour
    spot = site.spot_usd_per_hour if options.spot else None
    if not (expected := spot or on_demand):
        return None
    ceiling = min(expected * _SPOT_HEADROOM, on_demand or float("inf")) if spot else expected
    extras = disk_gb(options, site) * _GP3_USD_PER_GB_HOUR
    if site.data_gb and not site.instance.store_gb:
        extras += _FAST_DISK_USD_PER_HOUR
    if not options.private_ips:
        extras += _PUBLIC_ADDRESS_USD_PER_HOUR
    return expected + extras, max(expected, ceiling) + extras
