"""Writes events.jsonl, one JSON object a line. `event_types` reads it."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from imagenet18.text import plural

VERSION = 1
FILE = "events.jsonl"
TEXT_FILE = "event.log"  # the same events less the steps, in the original trainer's format


def encode_event(kind: str, **values: Any) -> bytes:
    # JSON has no NaN, and strict readers refuse Python's spelling of it.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    event = {"version": VERSION, "kind": kind, "time": round(time.time(), 3), **finite}
    return json.dumps(event).encode() + b"\n"


def describe_sharpness(found: Mapping[str, Any]) -> str:
    """Returns the line that `eval`, the trainer and the live view print."""
    line = f"Sharpness {found['sharpness']:.4g}, on {plural(found['sharpness_images'], 'image')}"
    iterations = plural(found["sharpness_iterations"], "iteration")
    if found["sharpness_converged"]:
        return f"{line}, after {iterations}"
    return (
        f"{line}. It is only a lower bound: the residual is still "
        f"{found['sharpness_residual']:.1%} after {iterations}. Raise --sharpness-iterations"
    )
