"""Polling and retrying, with back-off."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from imagenet18.errors import UnreachableError

T = TypeVar("T")


def poll(seconds: float, longest_pause: float = 5, pause: float = 0.5) -> Iterator[float]:
    """Yields the time spent so far, at growing intervals, until `seconds` have passed."""
    began = time.monotonic()
    while (spent := time.monotonic() - began) < seconds:
        yield spent
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)


def retry(action: Callable[[], T], seconds: float) -> T:
    """Repeats what is unreachable until `seconds` after its first failure, and then raises."""
    pauses = poll(seconds)  # a generator, so its time counts from its first use
    while True:
        try:
            return action()
        except UnreachableError:
            if next(pauses, None) is None:
                raise
