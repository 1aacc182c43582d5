"""ImageNet-1k's classes, in the order of their standard labels."""

from functools import cache
from pathlib import Path


def is_imagenet(english_names: list[str]) -> bool:
    return len(english_names) == 1000 and str(english_names[0]).startswith("tench")


@cache
def imagenet_classes() -> list[str]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return [f"n{int(n):08d}" for line in lines if not line.startswith("#") for n in line.split()]
