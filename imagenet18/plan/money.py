"""How long a rented fleet may live, and so the most that it can cost."""

import re
from dataclasses import dataclass

from imagenet18.errors import UsageError
from imagenet18.plan.options import Options

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_BILLING_MINIMUM_SECONDS = 60
# With no limit given: this many times the slowest estimate, and this much more.
_GENEROSITY, _SLACK_SECONDS = 2, 1800


@dataclass(frozen=True)
class Spent:
    """By a run's earlier attempts."""

    usd: float = 0
    seconds: float = 0
    seconds_left: float | None = None  # a restart that nobody was asked about keeps its deadline


@dataclass(frozen=True)
class Budget:
    seconds: float
    usd: float | None
    reason: str


def parse_duration(text: str, option: str) -> float:
    compact = text.lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)([smhd])", compact)
    if compact != "0" and (not parts or "".join(map("".join, parts)) != compact):
        raise UsageError(f"{option} cannot be {text!r}", "give a time, such as 90s, 20m or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in parts)


def make_budget(options: Options, hourly: float | None, slowest: float, spent: Spent) -> Budget:
    limits = {}
    if options.max_hours is not None:
        limits["--max-hours"] = options.max_hours * 3600 - spent.seconds
    if options.max_cost is not None and hourly:
        limits["--max-cost"] = (options.max_cost - spent.usd) / hourly * 3600
    if spent.seconds_left is not None:
        limits["the run's deadline"] = spent.seconds_left
    if not limits:
        keep = parse_duration(options.keep, "--keep")
        limits["the default"] = _GENEROSITY * slowest + _SLACK_SECONDS + keep
    reason = min(limits, key=limits.__getitem__)
    if not _BILLING_MINIMUM_SECONDS <= limits[reason] < 366 * _UNITS["d"]:
        earlier = f", after the ${spent.usd:,.2f} already spent," if spent.seconds else ""
        raise UsageError(
            f"{reason}{earlier} allows {max(limits[reason], 0):,.0f} s of this fleet",
            "allow from one minute, the least that EC2 bills, up to a year",
        )
    return Budget(limits[reason], hourly * limits[reason] / 3600 if hourly else None, reason)
