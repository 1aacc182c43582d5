"""Works out how long a fleet may run, and so the most that it can cost."""

import math
from dataclasses import dataclass

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Billing, Fleet
from imagenet18.plan.options import Options, seconds_in

_BILLING_MINIMUM_SECONDS = 60
_YEAR_SECONDS = 366 * 86_400
# With no limit given: this many times the slowest estimate, and this much more.
_FACTOR, _SLACK_SECONDS = 2, 1800


@dataclass(frozen=True)
class Spent:
    """What a run's earlier attempts have used."""

    usd: float = 0
    seconds: float = 0
    # An automatic restart has only what is left of the last attempt's limit, at that one's price.
    seconds_left: float | None = None
    hourly_usd: float | None = None


@dataclass(frozen=True)
class Budget:
    seconds: float
    usd: float | None
    reason: str
    per_job: bool = False  # each job has this long, from when it is started


def job_time_limit(options: Options, fleet: Fleet, slowest: float | None) -> Budget | None:
    """Returns the limit of each job that a scheduler runs, if one is given or can be estimated."""
    if limits := options.job_time_limits():
        reason = min(limits, key=limits.__getitem__)
        if limits[reason] < 1:
            raise UsageError(f"{reason} allows the job no time", "give more, or leave it out")
        is_limited = limits[reason] < math.inf
        return Budget(limits[reason], None, reason, per_job=True) if is_limited else None
    if slowest is None:
        return None
    seconds = math.ceil((_FACTOR * slowest + _SLACK_SECONDS) / 60) * 60
    if fleet.job_limit and fleet.job_limit < seconds:
        return Budget(fleet.job_limit, None, "the scheduler's maximum", per_job=True)
    return Budget(seconds, None, "the default", per_job=True)


def make_budget(
    options: Options, billing: Billing | None, slowest: float | None, spent: Spent
) -> Budget | None:
    """Returns None for machines of the user's own that have no time limit."""
    hourly, limits = billing and billing.ceiling_hourly_usd, {}
    upfront = billing.upfront_usd if billing else 0
    if options.max_hours is not None:
        limits["--max-hours"] = options.max_hours * 3600 - spent.seconds
    if options.max_cost is not None and hourly:
        limits["--max-cost"] = (options.max_cost - spent.usd - upfront) / hourly * 3600
    if spent.seconds_left is not None and not limits:
        limits["the run's deadline"] = _seconds_left_at_this_price(spent, billing)
    if not limits and not billing:
        return None
    if not limits and slowest is not None:
        limits["the default"] = _FACTOR * slowest + _SLACK_SECONDS + seconds_in(options.keep)
    if not limits:
        problem = "a script's time cannot be estimated, so rented machines need a limit"
        if hourly:
            raise UsageError(problem, "give --max-cost or --max-hours")
        raise UsageError(
            f"{problem}, and with no known price --max-cost cannot be one", "give --max-hours"
        )
    if billing and billing.reserved_seconds is not None:
        limits["the Capacity Block's end"] = billing.reserved_seconds
    reason = min(limits, key=limits.__getitem__)
    if not (_BILLING_MINIMUM_SECONDS if billing else 1) <= limits[reason] < _YEAR_SECONDS:
        used = f"${spent.usd:,.2f}" if billing else f"{spent.seconds:,.0f} s"
        earlier = f", after the {used} already spent," if spent.seconds else ""
        raise UsageError(
            f"{reason}{earlier} allows {max(limits[reason], 0):,.0f} s of this fleet",
            "allow from one minute up to a year",
        )
    usd = hourly * limits[reason] / 3600 + upfront if hourly else None
    return Budget(limits[reason], usd, reason)


def _seconds_left_at_this_price(spent: Spent, billing: Billing | None) -> float:
    """Converts the time that is left to this fleet's price, since the type may have changed."""
    seconds = spent.seconds_left or 0
    if not (billing and billing.hourly_usd and spent.hourly_usd):
        return seconds
    return (seconds * spent.hourly_usd - 3600 * billing.upfront_usd) / billing.hourly_usd
