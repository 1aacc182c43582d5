"""What a cloud says of where a fleet could be had, and the choice of the best place. All pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from imagenet18.errors import Error


@dataclass(frozen=True)
class Demand:
    instance_types: tuple[str, ...]  # in order of preference
    machines: int
    spot: bool  # which market is preferred
    hours: float | None


@dataclass(frozen=True)
class VcpuQuota:
    needed: int
    used: int
    allowed: int
    request: str  # the command that asks for enough

    @property
    def shortfall(self) -> int:
        return max(self.needed + self.used - self.allowed, 0)


@dataclass(frozen=True)
class Market:
    """On demand, or spot. Here and below, None means that the cloud did not say."""

    usd_per_hour: float | None  # of one machine; for spot, in the dearest zone
    quota: VcpuQuota | None


@dataclass(frozen=True)
class BlockOffer:
    id: str
    zone: str
    start: datetime
    end: datetime
    price: float  # of the whole block, paid up front
    currency: str


@dataclass(frozen=True)
class Availability:
    """One instance type in one region."""

    instance_type: str
    region: str
    zones: tuple[str, ...] | None
    on_demand: Market
    spot: Market
    blocks: tuple[BlockOffer, ...] | None
    spot_scores: dict[str, int]  # from 1 to 10, for the zones that were scored


@dataclass(frozen=True)
class CapacityReport:
    rows: list[Availability]
    home_region: str
    block_hours: int
    problems: list[Error]  # one for each kind of look-up that failed


@dataclass(frozen=True)
class Choice:
    row: Availability
    spot: bool

    @property
    def market(self) -> Market:
        return self.row.spot if self.spot else self.row.on_demand

    @property
    def shortfall(self) -> int:
        return self.market.quota.shortfall if self.market.quota else 0


def best_choices(report: CapacityReport, demand: Demand) -> list[Choice]:
    """Returns the best choice that no quota rules out, then its fallbacks in the same region."""

    def rank(choice: Choice) -> tuple[float, ...]:
        row, market = choice.row, choice.market
        return (
            market.quota is None,
            row.zones is None,
            choice.spot != demand.spot,
            market.usd_per_hour is None,
            demand.instance_types.index(row.instance_type),
            -max(row.spot_scores.values(), default=0) if choice.spot else 0,
            row.region != report.home_region,  # where the data probably is
            market.usd_per_hour or 0,
            -len(row.zones or ()),
        )

    ranked = sorted((each for each in _choices(report) if not each.shortfall), key=rank)
    # A fallback that is less certain than the best could fail the whole launch's checks.
    return [
        each
        for each in ranked
        if each.row.region == ranked[0].row.region and rank(each)[:4] == rank(ranked[0])[:4]
    ]


def quota_to_raise(report: CapacityReport, demand: Demand) -> Choice | None:
    """Returns the preferred type where its quota falls least short."""

    def rank(choice: Choice) -> tuple[float, ...]:
        return (
            choice.spot != demand.spot,
            choice.market.usd_per_hour is None,
            demand.instance_types.index(choice.row.instance_type),
            choice.shortfall,
            choice.row.region != report.home_region,
            choice.market.usd_per_hour or math.inf,
        )

    return min((each for each in _choices(report) if each.shortfall), key=rank, default=None)


def _choices(report: CapacityReport) -> Iterator[Choice]:
    return (Choice(row, spot) for row in report.rows for spot in (False, True))
