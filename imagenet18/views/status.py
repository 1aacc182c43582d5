"""Shows the status of one run, and the list of all."""

import time
from collections import Counter
from typing import Any

from imagenet18.formats.states import FINAL, State
from imagenet18.recipe.settings import target_of
from imagenet18.text import command, duration, local_time, percent, print_table, say


def print_status(status: dict[str, Any]) -> None:
    attempts = f" and {status['attempt']} attempts" if status["attempt"] > 1 else ""
    say(f"Run       {status['run']} ({status['provider']})")
    pending = "; the command that follows it is restarting it" if status["restarting"] else ""
    say(f"State     {status['state']}, after {duration(status['seconds'])}{attempts}{pending}")
    if status["step"] is not None:
        say(
            f"Progress  epoch {status['epoch']} of 0-{status['epochs'] - 1}, step "
            f"{status['step']}/{status['steps']}, {status['images_per_second']:,.0f} img/s"
        )
    if status["top1"] is not None:
        say(
            f"Accuracy  top-1 {percent(status['top1'])}, top-5 {percent(status['top5'])}, "
            f"on {status['val_images']:,} images"
        )
    if status["sharpness"] is not None:
        capped = "" if status["sharpness_converged"] else " or more: it ran out of iterations"
        say(f"Sharpness {status['sharpness']:.4g}{capped}")
    if status["missed_target"]:
        go_on = command("resume --extra-epochs 2", status["run"])
        metric, target = target_of(status)
        say(
            f"Target    missed: the best top-{metric[-1]} is {status[f'best_{metric}']:.3f}%, "
            f"short of {target:g}%. To go on: {go_on}"
        )
    states = Counter(node["state"] for node in status["nodes"])
    say(f"Nodes     {', '.join(f'{count} {state}' for state, count in states.items())}")
    if status["usd"] is not None:
        say(f"Cost      about ${status['usd']:,.2f}{_what_remains(status)}")
    waiting = "" if status["fetched"] else f", after `{command('fetch', status['run'])}`"
    say(f"Results   {status['results']}{waiting}")
    labels = {
        "reason": "Waiting",
        "output": "Stored",
        "error": "Cause",
        "continue_with": "Continue",
    }
    for key, label in labels.items():
        if status[key]:
            say(f"{label:<10}{status[key]}")


def _what_remains(status: dict[str, Any]) -> str:
    if status["successor"]:
        return f"; {status['successor']} has taken the machines"
    if status["released"] and not status["usd"]:
        return "; no machine was rented"
    if status["released"]:
        return "; the machines have been given back"
    if kept_until := status["kept_until"]:
        again = command("launch --on", status["run"])
        return f"; the machines are kept until {local_time(kept_until)}, for `{again}`"
    if status["state"] in FINAL:
        return f"; `{command('down', status['run'])}` makes sure that nothing is left"
    if not status["deadline"]:
        return "; nothing is billed until the machines come"
    latest = local_time(status["deadline"])
    return f" so far, at ${status['hourly_usd']:,.2f} an hour, until {latest} at the latest"


def print_runs(statuses: list[dict[str, Any]]) -> None:
    rows = [
        (
            status["run"],
            status["region"] or status["provider"],
            status["state"]
            + (", kept" if status["kept_until"] else "")
            + ("*" if _may_have_machines(status) else ""),
            time.strftime("%b %d %H:%M", time.localtime(status["created"])),
            duration(status["seconds"]),
            status["epoch"],
            percent(status["top5"]),
            None if status["usd"] is None else f"${status['usd']:,.2f}",
        )
        for status in statuses
    ]
    print_table(["run", "on", "state", "started", ">time", ">epoch", ">top-5", ">cost"], rows)
    if any(map(_may_have_machines, statuses)):
        say("* may still have machines")


def _may_have_machines(status: dict[str, Any]) -> bool:
    return status["usd"] is not None and not status["released"] and status["state"] != State.QUEUED
