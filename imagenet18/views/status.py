"""Shows the status of one run, and the list of all."""

import time
from collections import Counter
from typing import Any

from imagenet18.formats.states import FINAL, State
from imagenet18.json_output import quoted_fixes
from imagenet18.recipe.settings import target_of
from imagenet18.text import (
    amount,
    command,
    duration,
    local_time,
    metric_name,
    metrics,
    percent,
    plural,
    print_table,
    say,
)


def print_status(status: dict[str, Any], with_cause: bool = True) -> None:
    attempts = f" and {status['attempt']} attempts" if status["attempt"] > 1 else ""
    pending = "; the command that follows it is restarting it" if status["restarting"] else ""
    states = Counter(node["state"] for node in status["nodes"])
    waiting = "" if status["fetched"] else f", after `{command('fetch', status['run'])}`"
    usd, error = status["usd"], status["error"]
    lines = {
        "Run": f"{status['run']} ({status['provider']})",
        "State": f"{status['state']}, after {duration(status['seconds'])}{attempts}{pending}",
        "Progress": status["step"] is not None and _progress(status),
        **_scores(status),
        "Sharpness": status["sharpness"] is not None and _sharpness(status),
        "Target": status["missed_target"] and _missed_target(status),
        "Nodes": ", ".join(f"{count} {state}" for state, count in states.items()),
        "Cost": usd is not None and f"about ${usd:,.2f}{_what_remains(status)}",
        "Results": f"{status['results']}{waiting}",
        "Waiting": status["reason"],
        "Stored": status["output"],
        "Cause": with_cause and error,
        "Fix": not quoted_fixes(error or "") and status["fix"],
        "Continue": status["continue_with"],
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<10}{text}")


def _progress(status: dict[str, Any]) -> str:
    done, rest = divmod(status["epoch"] * status["steps"] + status["step"], status["steps"])
    within = f" and {rest:,} of the next one's {status['steps']:,} steps" if rest else ""
    speed = f"{status['images_per_second']:,.0f} img/s"
    extension = f", in extension {status['extensions']}" if status["extensions"] else ""
    return f"{done} of {plural(status['epochs'], 'epoch')}{within}{extension}, at {speed}"


def _scores(status: dict[str, Any]) -> dict[str, str]:
    """Returns a line for the best checkpoint, which `eval` and `export` use, and for the last."""
    if status["top1"] is None:
        return {}

    def pair(prefix: str) -> str:
        keys = metrics(status["full_imagenet"])
        return ", ".join(f"{metric_name(key)} {percent(status[prefix + key])}" for key in keys)

    last = {"Last": f"{pair('')}, on {status['val_images']:,} images"}
    if status["best_top1"] is None:
        return last
    by = f", chosen by {metric_name(status['best_by'])}" if status["best_by"] else ""
    return {"Best": f"{pair('best_')}{by}: best.pt"} | last


def _sharpness(status: dict[str, Any]) -> str:
    capped = "" if status["sharpness_converged"] else " or more: it ran out of iterations"
    return f"{status['sharpness']:.4g}{capped}"


def _missed_target(status: dict[str, Any]) -> str:
    metric, target = target_of(status)
    return (
        f"missed: the best {metric_name(metric)} is {status[f'best_{metric}']:.3f}%, short of "
        f"{target:g}%. To go on: {command('resume --extra-epochs 2', status['run'])}"
    )


def _what_remains(status: dict[str, Any]) -> str:
    if status["successor"]:
        return f"; {status['successor']} has taken the machines"
    if status["released"] and not status["usd"]:
        return "; no machine was rented"
    if status["released"]:
        return "; the machines have been given back"
    if kept_until := status["kept_until"]:
        again = f", for `{command('launch --on', status['run'])}`" if status["reusable"] else ""
        return f"; the machines are kept until {local_time(kept_until)}{again}"
    if status["state"] in FINAL:
        return f"; `{command('down', status['run'])}` makes sure that nothing is left"
    if not status["deadline"]:
        return "; nothing is billed until the machines come"
    latest = local_time(status["deadline"])
    return f" so far, at ${status['hourly_usd']:,.2f} an hour, until {latest} at the latest"


def print_runs(statuses: list[dict[str, Any]]) -> None:
    now = time.time()

    def score(status: dict[str, Any], key: str) -> str:
        best = status[f"best_{key}"]
        return percent(best) if best is not None or not status[key] else f"({percent(status[key])})"

    rows = [
        (
            status["run"],
            f"{len(status['nodes'])} x {status['region'] or status['provider']}",
            status["state"]
            + (", kept" if status["kept_until"] else "")
            + ("*" if _may_have_machines(status) else ""),
            _age(now - status["created"]),
            duration(status["seconds"]),
            score(status, "top5") if status["full_imagenet"] else None,
            score(status, "top1"),
            amount(status["bytes"]),
            None if status["usd"] is None else f"${status['usd']:,.2f}",
        )
        for status in statuses
    ]
    headings = ["run", "nodes", "state", ">age", ">time", ">best top-5", ">best top-1"]
    print_table([*headings, ">size", ">cost"], rows, skip_empty=True)
    if any(map(_may_have_machines, statuses)):
        say("* may still have machines")
    if any(status["best_top1"] is None and status["top1"] for status in statuses):
        say("A score in brackets is the last epoch's.")


def _age(seconds: float) -> str:
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, length = next((each for each in units if seconds >= each[1]), ("s", 1))
    return f"{max(0, seconds) // length:.0f} {unit}"


def _may_have_machines(status: dict[str, Any]) -> bool:
    return status["usd"] is not None and not status["released"] and status["state"] != State.QUEUED
