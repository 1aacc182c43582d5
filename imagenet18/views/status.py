"""The status of one run, and the list of all."""

import time
from collections import Counter
from typing import Any

from imagenet18.views.text import duration, percent, print_table, say


def print_status(status: dict[str, Any]) -> None:
    say(f"Run       {status['run']} ({status['provider']})")
    say(f"State     {status['state']}, after {duration(status['seconds'])}")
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
    states = Counter(node["state"] for node in status["nodes"])
    say(f"Nodes     {', '.join(f'{count} {state}' for state, count in states.items())}")
    say(f"Results   {status['dir']}")
    if status["error"]:
        say(f"Cause     {status['error']}")


def print_runs(statuses: list[dict[str, Any]]) -> None:
    rows = [
        (
            status["run"],
            status["provider"],
            status["state"],
            time.strftime("%b %d %H:%M", time.localtime(status["created"])),
            duration(status["seconds"]),
            status["epoch"],
            percent(status["top1"]),
            percent(status["top5"]),
        )
        for status in statuses
    ]
    print_table(["run", "on", "state", "started", ">time", ">epoch", ">top-1", ">top-5"], rows)
