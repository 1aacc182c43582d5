"""Shows a forecast in a line, in full, or as JSON."""

from typing import Any

from imagenet18.plan.forecast import Forecast
from imagenet18.plan.plan import Plan
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES
from imagenet18.text import duration, plural, print_table, say, say_wrapped


def estimate_document(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    def span(seconds: float) -> dict[str, Any]:
        low, high = seconds * forecast.fastest, seconds * forecast.slowest
        ranges = {
            "seconds_range": [low, high],
            "usd_range": [forecast.usd(low), forecast.usd(high)],
        }
        return {"seconds": seconds, "usd": forecast.usd(seconds), **ranges}

    target = forecast.seconds_to_target
    extended = forecast.seconds_with_extensions
    return {
        "instance_type": plan.fleet.hardware and plan.fleet.hardware.name,
        "machines": plan.fleet.machines,
        "schedule": _schedule(plan),
        "hourly_usd": forecast.hourly_usd,
        "priced": plan.fleet.billing and plan.fleet.billing.source,
        "basis": forecast.basis.text,
        "evidence": plan.evidence and plan.evidence.kind,
        "evidence_detail": plan.evidence and plan.evidence.text,
        "train_images": plan.fleet.train_images or IMAGENET_TRAIN_IMAGES,
        "assumes_imagenet": not plan.fleet.data_size,
        "warnings": plan.warnings,
        **span(forecast.expected_seconds),
        "to_target": span(target) if target else None,
        "whole_schedule": span(forecast.seconds),
        "with_extensions": span(extended) if forecast.extension_seconds else None,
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
    rows = [(name, duration(s), _usd(forecast, s)) for name, s in forecast.parts]
    print_table(["part", ">time", ">cost"], rows, skip_empty=True)
    say()
    target = forecast.seconds_to_target
    lines = {
        "Fleet": plan.fleet.summary,
        "Price": plan.fleet.details.get("Price"),
        "Data": describe_data(plan),
        "Schedule": _schedule(plan),
        "Evidence": str(plan.evidence or ""),
        "To the target": headline(forecast, target) if target else None,
        "Whole schedule": headline(forecast, forecast.seconds),
    }
    if forecast.extension_seconds:
        lines["If it misses"] = f"up to {headline(forecast, forecast.seconds_with_extensions)}"
    for label, text in lines.items():
        if text:
            say_wrapped(text, f"{label:<16}")
    say()
    say_wrapped(f"This is an estimate, {forecast.basis.text}.")
    if (billing := plan.fleet.billing) and billing.timed_fleets:
        say(f"Boot and teardown are as timed on {plural(billing.timed_fleets, 'fleet')} of yours.")
    elif billing:
        say("Boot, data and teardown are assumed, until you have run this type.")
    for warning in plan.warnings:
        say_wrapped(warning, "Warning: ")


def describe_data(plan: Plan) -> str:
    """Names the dataset and its size, or says that ImageNet's size is assumed."""
    name = plan.options.data or plan.fleet.default_data or DATA_PLACEHOLDER
    if not (size := plan.fleet.data_size):
        return f"{name}, assumed to be ImageNet's size: {IMAGENET_TRAIN_IMAGES:,} training images"
    classes = f" in {size.classes:,} classes" if size.classes else ""
    return f"{name}: {size.train_images:,} training images{classes}"


def _schedule(plan: Plan) -> str | None:
    return plan.training.schedule.name if plan.training else None


def _usd(forecast: Forecast, seconds: float) -> str:
    return dollars(forecast.usd(seconds))


def dollars(usd: float | None) -> str:
    return "-" if usd is None else f"${usd:,.{2 if usd < 10 else 0}f}"
