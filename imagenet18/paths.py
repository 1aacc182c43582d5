"""Paths on this computer."""

import os
import re
from pathlib import Path

from imagenet18.store import is_url

GENERATED_DATA = ("demo", "synthetic")
ON_NODE = "node:"  # before a path that is on the nodes, not on this computer
_WEIGHT_SUFFIXES = (".pt", ".pth", ".safetensors", ".ckpt", ".bin", ".tar", ".onnx")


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


def names_a_file(source: str) -> bool:
    return "/" in source or source.lower().endswith(_WEIGHT_SUFFIXES) or os.path.lexists(source)


def is_model_name(source: str) -> bool:
    """True for what could name a model on the Hugging Face Hub, and is no path here."""
    if source.lower().endswith(_WEIGHT_SUFFIXES) or os.path.lexists(source.partition("/")[0]):
        return False
    return bool(re.fullmatch(r"(hf[-_]hub:|timm:)?(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII))


def located(place: str) -> str:
    """Makes an option's value absolute, if it is a path on this computer."""
    elsewhere = place in GENERATED_DATA or place.startswith(ON_NODE) or is_url(place)
    return place if elsewhere else absolute(place)
