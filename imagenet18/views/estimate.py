"""A forecast, in a line, in full, and against other fleets'."""

from typing import Any

from imagenet18.plan.forecast import Forecast
from imagenet18.plan.instances import RETIRED
from imagenet18.plan.plan import Plan
from imagenet18.text import duration, print_table, say

_RETIRED = "AWS has retired P3, and may not offer it to you."


def estimate_document(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    def span(seconds: float) -> dict[str, Any]:
        low, high = seconds * forecast.fastest, seconds * forecast.slowest
        ranges = {
            "seconds_range": [low, high],
            "usd_range": [forecast.usd(low), forecast.usd(high)],
        }
        return {"seconds": seconds, "usd": forecast.usd(seconds), **ranges}

    target = forecast.seconds_to_target
    instance = plan.fleet.instance
    return {
        "instance_type": instance.name if instance else None,
        "machines": plan.fleet.machines,
        "schedule": plan.schedule.name,
        "hourly_usd": forecast.hourly_usd,
        "priced": plan.fleet.priced,
        "basis": forecast.basis,
        **span(forecast.expected_seconds),
        "to_target": span(target) if target else None,
        "whole_schedule": span(forecast.seconds),
        "parts": [
            {"part": name, "seconds": s, "usd": forecast.usd(s)} for name, s in forecast.parts
        ],
        "epochs": [{"epoch": number, "seconds": s} for number, s in forecast.epochs.items()],
    }


def headline(forecast: Forecast, seconds: float) -> str:
    low, high = seconds * forecast.fastest, seconds * forecast.slowest
    times = f"{duration(seconds)} ({duration(low)} to {duration(high)})"
    if not forecast.hourly_usd:
        return times
    return f"{times}, {_usd(forecast, seconds)} ({_usd(forecast, low)} to {_usd(forecast, high)})"


def print_estimate(plan: Plan, forecast: Forecast) -> None:
    say(f"{plan.fleet.summary}; schedule {plan.schedule.name}")
    if price := plan.fleet.details.get("Price"):
        say(price)
    say()
    print_table(
        ["part", ">time", ">cost"], [(n, duration(s), _usd(forecast, s)) for n, s in forecast.parts]
    )
    say()
    if forecast.seconds_to_target:
        say(f"To the target   {headline(forecast, forecast.seconds_to_target)}")
    say(f"Whole schedule  {headline(forecast, forecast.seconds)}")
    say(f"\nThis is an estimate, {forecast.basis}.")
    if plan.fleet.instance and plan.fleet.instance.name in RETIRED:
        say(_RETIRED)


def print_comparison(documents: list[dict[str, Any]]) -> None:
    """Fastest first, with each fleet's place by cost beside it."""
    by_cost = sorted(documents, key=lambda document: document["usd"])
    rows = [
        (
            place,
            by_cost.index(each) + 1,
            f"{each['machines']} x {each['instance_type']}",
            each["schedule"],
            duration(each["seconds"]),
            f"${each['usd']:,.0f}",
            "${:,.0f}-{:,.0f}".format(*each["usd_range"]),
            _basis_in_a_word(each["basis"]),
        )
        for place, each in enumerate(documents, 1)
    ]
    print_table([">#time", ">#cost", "fleet", ">recipe", ">time", ">cost", ">range", "basis"], rows)
    _print_the_price_of_doubling(documents)
    sources = sorted({each["priced"] for each in documents})
    say(f"Prices are {', or '.join(sources)}.\n{_RETIRED}")


def _print_the_price_of_doubling(documents: list[dict[str, Any]]) -> None:
    """For the largest fleet, of the type that the model was fitted to if that is there."""
    large = max(documents, key=lambda d: ("fitted" in d["basis"], d["machines"], -d["usd"]))
    name, machines = large["instance_type"], large["machines"]
    fleets = {(each["instance_type"], each["machines"]): each for each in documents}
    if small := fleets.get((name, machines // 2)):
        saved = 1 - large["seconds"] / small["seconds"]
        say(
            f"\n{machines} x {name} take {abs(saved):.0%} {'less' if saved > 0 else 'more'} time "
            f"than {machines // 2}, for {large['usd'] / small['usd']:.1f} times the bill."
        )


def _basis_in_a_word(basis: str) -> str:
    first = basis.split()[0]
    return {"from": "measured", "partly": "mixed"}.get(first, first)


def _usd(forecast: Forecast, seconds: float) -> str:
    usd = forecast.usd(seconds)
    return "-" if usd is None else f"${usd:,.{2 if usd < 100 else 0}f}"
