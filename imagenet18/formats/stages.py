"""The stages of an attempt that are timed. Each is stored under its value, in seconds."""

from collections.abc import Iterable, Mapping
from enum import StrEnum


class TimedStage(StrEnum):
    """In order. Those in OVERLAPPED run beside `SET_UP`, and the others one after another."""

    QUEUE = "queue"  # until the request that brought machines; nothing is billed
    BOOT = "boot"  # until every machine answers over SSH
    SET_UP = "set-up"  # until every agent has started
    PACKAGES = "packages"
    IMPORT = "torch import"
    DATA_COPY = "data copy"  # of what the workers need to start
    DATA_WAIT = "data wait"  # until the workers start
    WORKERS = "workers"
    UPLOAD = "upload"  # of the last results


OVERLAPPED = (TimedStage.PACKAGES, TimedStage.IMPORT, TimedStage.DATA_COPY)


def slowest(nodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns each stage's longest time on any node."""
    longest: dict[str, float] = {}
    for stages in nodes:
        longest |= {name: max(seconds, longest.get(name, 0)) for name, seconds in stages.items()}
    return longest
