"""Asks each region for a fleet's zones, quotas, prices, spot scores and Capacity Block offers.

Every call only reads. A look-up that fails leaves its own field unknown.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from imagenet18.errors import Error, UsageError, suggest
from imagenet18.parallel import in_parallel
from imagenet18.providers.aws import market
from imagenet18.providers.aws.account import DENIED, UNANSWERED, Account, AwsError
from imagenet18.providers.aws.config import INSTANCE_TYPES, NEAREST_8_GPU_TYPE, RETIRED
from imagenet18.providers.capacity import (
    Availability,
    BlockOffer,
    CapacityReport,
    Demand,
    Market,
    VcpuQuota,
)

T = TypeVar("T")
_MOST_BLOCK_DAYS = 182
_MOST_SCORED_REGIONS = 10  # in one request
_MOST_REGIONS_NAMED = 3
_SCORE_LIMIT = "EC2 limits new questions in a day: repeat an earlier one, or wait"
_LIMIT_FIXES = {
    "MaxConfigLimitExceeded": _SCORE_LIMIT,
    "MaxConfigLimitExceededException": _SCORE_LIMIT,
    "TargetCapacityLimitExceeded": "EC2 scores only fleets near your recent spot use",
    "CapacityBlockDescribeLimitExceeded": "ask again later, or check your Capacity Block quota",
}


class _Lookups:
    """Runs look-ups, and keeps their failures by subject and region."""

    def __init__(self) -> None:
        self._failures: dict[str, dict[str, AwsError]] = defaultdict(dict)

    def attempt(self, subject: str, account: Account, lookup: Callable[[], T]) -> T | None:
        try:
            return lookup()
        except AwsError as error:
            self._failures[subject][account.region] = error
            return None

    def is_unreachable(self, account: Account) -> bool:
        errors = (each.get(account.region) for each in list(self._failures.values()))
        return any(error and error.code == UNANSWERED for error in errors)

    def problems(self) -> list[Error]:
        return [_problem(subject, errors) for subject, errors in sorted(self._failures.items())]


def survey(account: Account, demand: Demand, every_region: bool) -> CapacityReport:
    account.call("sts", "GetCallerIdentity")  # bad credentials are one error, not many notes
    lookups, regions = _Lookups(), None
    if every_region:
        regions = lookups.attempt("Other regions", account, account.enabled_regions)
    accounts = [account.in_region(name) for name in sorted(regions or [account.region])]
    by_region = in_parallel(lambda each: _survey_region(each, demand, lookups), accounts)
    by_type = in_parallel(
        lambda rows: _with_scores(account, rows, demand.machines, lookups),
        [
            [row for rows in by_region for row in rows if row.instance_type == name]
            for name in demand.instance_types
        ],
    )
    problems = lookups.problems()
    if not any(by_type) and problems:
        raise Error("\n".join(map(str, problems)))
    for name, rows in zip(demand.instance_types, by_type, strict=True):
        if not rows:
            problems.append(_not_offered(name, [each.region for each in accounts]))
    if not any(by_type):
        raise UsageError("\n".join(map(str, problems)))
    if not _fits_a_block(demand):
        problems.append(Error(f"A Capacity Block lasts at most {_MOST_BLOCK_DAYS} days"))
    everything = [row for rows in by_type for row in rows]
    return CapacityReport(everything, account.region, block_hours(demand.hours), problems)


def block_hours(hours: float | None) -> int:
    """Rounds up to a length that EC2 sells: whole days up to 14, and then whole weeks."""
    days = math.ceil((hours or 24) / 24)
    return 24 * (days if days <= 14 else 7 * math.ceil(days / 7))


def _survey_region(account: Account, demand: Demand, lookups: _Lookups) -> list[Availability]:
    """Asks one question at a time, since EC2 throttles searches for blocks by region."""

    def look(subject: str, lookup: Callable[..., T], *arguments: Any) -> T | None:
        return lookups.attempt(subject, account, lambda: lookup(account, *arguments))

    @cache  # types of one family share a quota
    def read_quota(code: str) -> market.Quota | None:
        return look("Quotas", market.read_quota, code)

    def quota(name: str, vcpus: int | None, spot: bool) -> VcpuQuota | None:
        code = market.quota_code(name, spot)
        if not (vcpus and code and (found := read_quota(code))):
            return None
        needed = vcpus * demand.machines
        request = market.increase_command(found, needed, account.region)
        return VcpuQuota(needed, found.used, found.allowed, request)

    offered = look("Zones", _offered_zones, demand.instance_types)
    if offered is None and lookups.is_unreachable(account):
        return []  # each further call would wait as long again
    rows = []
    for name in demand.instance_types if offered is None else offered:
        vcpus = look("vCPU counts", _vcpus, name)
        spot_prices = look("Spot prices", market.spot_prices, name) or {}
        if offered is None and not spot_prices:  # nothing says that this region has the type
            continue
        on_demand = look("On-demand prices", market.listed_price, name)
        row = Availability(
            instance_type=name,
            region=account.region,
            zones=offered[name] if offered else None,
            on_demand=Market(on_demand, quota(name, vcpus, spot=False)),
            spot=Market(max(spot_prices.values(), default=None), quota(name, vcpus, spot=True)),
            blocks=look("Capacity Blocks", _block_offers, name, demand),
            spot_scores={},
        )
        rows.append(row)
    return rows


def _offered_zones(account: Account, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    offers = account.describe(
        "DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        {"instance-type": names},
        LocationType="availability-zone",
    )
    return {
        name: tuple(sorted(zones))
        for name in names
        if (zones := [offer["Location"] for offer in offers if offer["InstanceType"] == name])
    }


def _vcpus(account: Account, name: str) -> int:
    if name in INSTANCE_TYPES:
        return INSTANCE_TYPES[name].vcpus
    (found,) = account.describe("DescribeInstanceTypes", "InstanceTypes", {}, InstanceTypes=[name])
    return int(found["VCpuInfo"]["DefaultVCpus"])


def _fits_a_block(demand: Demand) -> bool:
    return block_hours(demand.hours) <= 24 * _MOST_BLOCK_DAYS


def _block_offers(account: Account, name: str, demand: Demand) -> tuple[BlockOffer, ...]:
    if not _fits_a_block(demand):
        return ()
    try:
        offers = account.describe(
            "DescribeCapacityBlockOfferings",
            "CapacityBlockOfferings",
            {},
            InstanceType=name,
            InstanceCount=demand.machines,
            CapacityDurationHours=block_hours(demand.hours),
        )
    except AwsError as error:
        region_has_none = error.code in ("InvalidAction", "UnsupportedOperation")
        # Only the message tells this InvalidParameterValue from the others.
        if region_has_none or "not supported for Capacity Blocks" in error.message:
            return ()
        raise
    blocks = (
        BlockOffer(
            id=offer["CapacityBlockOfferingId"],
            zone=offer.get("AvailabilityZone", account.region),
            start=offer["StartDate"],
            end=offer["EndDate"],
            price=float(offer["UpfrontFee"]),
            currency=offer["CurrencyCode"],
        )
        for offer in offers
    )
    return tuple(sorted(blocks, key=lambda block: (block.start, block.price)))


def _with_scores(
    account: Account, rows: list[Availability], machines: int, lookups: _Lookups
) -> list[Availability]:
    """Scores one type's zones. EC2 allows few distinct requests a day, so regions share them."""
    scores: list[dict[str, Any]] = []
    for first in range(0, len(rows), _MOST_SCORED_REGIONS):
        ask = partial(
            account.describe,
            "GetSpotPlacementScores",
            "SpotPlacementScores",
            {},
            InstanceTypes=[rows[first].instance_type],
            TargetCapacity=machines,
            SingleAvailabilityZone=True,  # a fleet is all in one
            RegionNames=[row.region for row in rows[first : first + _MOST_SCORED_REGIONS]],
        )
        scores += lookups.attempt("Spot placement scores", account, ask) or []

    def add_scores(row: Availability) -> Availability:
        by_id = {s["AvailabilityZoneId"]: s["Score"] for s in scores if s["Region"] == row.region}
        if not by_id:
            return row
        there = account.in_region(row.region)
        names = lookups.attempt("Names of scored zones", there, lambda: _zone_names(there)) or {}
        return replace(row, spot_scores={names.get(id, id): score for id, score in by_id.items()})

    return in_parallel(add_scores, rows)


def _zone_names(account: Account) -> dict[str, str]:
    """Maps ids to names, which differ from one account to another."""
    zones = account.describe("DescribeAvailabilityZones", "AvailabilityZones", {})
    return {zone["ZoneId"]: zone["ZoneName"] for zone in zones}


def _problem(subject: str, errors: dict[str, AwsError]) -> Error:
    regions = sorted(errors)
    where = ", ".join(regions[:_MOST_REGIONS_NAMED])
    if more := regions[_MOST_REGIONS_NAMED:]:
        where += f" and {len(more)} more"
    error = errors[regions[0]]
    # A denial's message can be a thousand characters of encoded detail.
    why = f"{error.operation} is not allowed" if error.code in DENIED else error.problem
    fix = _LIMIT_FIXES.get(error.code, error.fix)
    return Error(f"{subject} could not be read from {where}: {why}", fix)


def _not_offered(name: str, regions: list[str]) -> Error:
    where = regions[0] if len(regions) == 1 else f"any of {len(regions)} regions"
    problem = f"{name} was not found on offer in {where}"
    if name in RETIRED:
        return Error(f"{problem}: AWS retired P3", f"give --instance-type {NEAREST_8_GPU_TYPE}")
    return Error(problem, "" if name in INSTANCE_TYPES else suggest(name, INSTANCE_TYPES))
