"""Counts the cores that this process may use."""

import os
import sys

from imagenet18.formats.job import CORES_VARIABLE


def usable_cores() -> int:
    """A container's CPU limit, or a job's share of a node, may be less than its affinity."""
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(visible, int(os.environ.get(CORES_VARIABLE) or visible)))
