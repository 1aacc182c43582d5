"""Paths on this computer."""

import os
from pathlib import Path

from imagenet18.store import is_url

GENERATED_DATA = ("demo", "synthetic")
ON_NODE = "node:"  # before a path that is on the nodes, not on this computer


def home() -> Path:
    """Returns the state folder, which holds runs and caches."""
    if chosen := os.environ.get("IMAGENET18_HOME"):
        return Path(absolute(chosen))
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "imagenet18")


def runs_folder() -> Path:
    return home() / "runs"


def absolute(path: str) -> str:
    """Makes a path absolute. Links stay, since resized copies stand beside the given name."""
    return os.path.normpath(Path(path).expanduser().absolute())


def located(place: str) -> str:
    """Makes an option's value absolute, if it is a path on this computer."""
    elsewhere = place in GENERATED_DATA or place.startswith(ON_NODE) or is_url(place)
    return place if elsewhere else absolute(place)
