"""Polling with back-off."""

import time
from collections.abc import Iterator


def poll(seconds: float, longest_pause: float = 5, pause: float = 0.5) -> Iterator[float]:
    """Yields the time spent so far, at growing intervals, until `seconds` have passed."""
    began = time.monotonic()
    while (spent := time.monotonic() - began) < seconds:
        yield spent
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
