"""Paths on this computer."""

import os
from pathlib import Path


def home() -> Path:
    """Where runs and caches are kept."""
    if chosen := os.environ.get("IMAGENET18_HOME"):
        return Path(absolute(chosen))
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "imagenet18")


def runs_folder() -> Path:
    return home() / "runs"


def absolute(path: str) -> str:
    """Links are not resolved: a dataset's resized copies stand beside the name that was given."""
    return os.path.normpath(Path(path).expanduser().absolute())


def located(place: str) -> str:
    """An option's value, made to mean the same from any folder."""
    elsewhere = place in ("demo", "synthetic") or place.startswith(("s3://", "node:"))
    return place if elsewhere else absolute(place)
