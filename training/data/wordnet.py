"""ImageNet-1k's classes, in the order of their standard labels."""

from functools import cache
from pathlib import Path


@cache
def imagenet_classes() -> list[str]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return [f"n{int(n):08d}" for line in lines if not line.startswith("#") for n in line.split()]
