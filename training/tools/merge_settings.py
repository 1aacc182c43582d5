"""Writes weights and the settings from the JSON beside them into one file, for --resume."""

from pathlib import Path
from typing import Any

from training.checkpoint import files
from training.checkpoint.weights import settings_beside


def merge_settings(source: str, output: str) -> dict[str, Any]:
    """Writes nothing for a checkpoint of ours, or if there are no settings to add."""
    saved = files.decode_checkpoint(files.read_file(source), source)
    if "arch" not in saved and (beside := settings_beside(Path(source))):
        files.write_tensors(saved | beside, Path(output))
    return {}
