"""Shows a forecast in a line, in full, or against other fleets'."""

from typing import Any

from imagenet18.plan.forecast import Forecast
from imagenet18.plan.plan import Plan
from imagenet18.text import duration, plural, print_table, say

_RETIRED = "Retired, and perhaps not offered to you: {}."


def estimate_document(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    def span(seconds: float) -> dict[str, Any]:
        low, high = seconds * forecast.fastest, seconds * forecast.slowest
        ranges = {
            "seconds_range": [low, high],
            "usd_range": [forecast.usd(low), forecast.usd(high)],
        }
        return {"seconds": seconds, "usd": forecast.usd(seconds), **ranges}

    target = forecast.seconds_to_target
    return {
        "instance_type": plan.fleet.hardware and plan.fleet.hardware.name,
        "machines": plan.fleet.machines,
        "schedule": _schedule(plan),
        "hourly_usd": forecast.hourly_usd,
        "priced": plan.fleet.billing and plan.fleet.billing.source,
        "basis": forecast.basis.text,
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
    say(f"{plan.fleet.summary}; schedule {_schedule(plan)}")
    if price := plan.fleet.details.get("Price"):
        say(price if forecast.hourly_usd else "Its price is unknown.")
    say()
    print_table(
        ["part", ">time", ">cost"], [(n, duration(s), _usd(forecast, s)) for n, s in forecast.parts]
    )
    say()
    if forecast.seconds_to_target:
        say(f"To the target   {headline(forecast, forecast.seconds_to_target)}")
    say(f"Whole schedule  {headline(forecast, forecast.seconds)}")
    say(f"\nThis is an estimate, {forecast.basis.text}.")
    if (billing := plan.fleet.billing) and billing.timed_fleets:
        say(f"Boot and teardown are as timed on {plural(billing.timed_fleets, 'fleet')} of yours.")
    elif billing:
        say("Boot, data and teardown are assumed, until you have run this type.")
    _print_retired([plan])


def print_comparison(pairs: list[tuple[Plan, Forecast]]) -> None:
    """Prints the fleets in the given order, with each one's place by cost."""
    documents: list[dict[str, Any]] = [
        estimate_document(*pair) | {"basis": pair[1].basis.kind} for pair in pairs
    ]
    by_cost = sorted((d for d in documents if d["usd"]), key=lambda document: document["usd"])
    rows = [
        (
            place,
            by_cost.index(each) + 1 if each["usd"] else None,
            f"{each['machines']} x {each['instance_type']}",
            each["schedule"],
            duration(each["seconds"]),
            f"${each['usd']:,.0f}" if each["usd"] else None,
            "${:,.0f}-{:,.0f}".format(*each["usd_range"]) if each["usd"] else None,
            each["basis"],
        )
        for place, each in enumerate(documents, 1)
    ]
    print_table([">#time", ">#cost", "fleet", ">recipe", ">time", ">cost", ">range", "basis"], rows)
    # What doubling buys the largest fleet, of the type that the model was fitted to if it is there.
    large = max(by_cost, key=lambda d: (d["basis"] == "fitted", d["machines"], -d["usd"]))
    name, machines = large["instance_type"], large["machines"]
    for small in (
        d for d in by_cost if (d["instance_type"], d["machines"]) == (name, machines // 2)
    ):
        saved = 1 - large["seconds"] / small["seconds"]
        say(
            f"\n{machines} x {name} take {abs(saved):.0%} {'less' if saved > 0 else 'more'} time "
            f"than {machines // 2}, for {large['usd'] / small['usd']:.1f} times the bill."
        )
    say(f"Prices are {', or '.join(sorted({each['priced'] for each in by_cost}))}.")
    if unpriced := sorted({each["instance_type"] for each in documents if not each["usd"]}):
        say(f"No price is known for {', '.join(unpriced)}.")
    _print_retired([plan for plan, _ in pairs])


def _print_retired(plans: list[Plan]) -> None:
    if names := {each.name for plan in plans if (each := plan.fleet.hardware) and each.retired}:
        say(_RETIRED.format(", ".join(sorted(names))))


def _schedule(plan: Plan) -> str | None:
    return plan.training.schedule.name if plan.training else None


def _usd(forecast: Forecast, seconds: float) -> str:
    usd = forecast.usd(seconds)
    return "-" if usd is None else f"${usd:,.{2 if usd < 100 else 0}f}"
