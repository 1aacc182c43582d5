"""Fetches and checks the weights that a run is to start from."""

from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from training.checkpoint.files import write_tensors
from training.checkpoint.pretrained import as_checkpoint
from training.checkpoint.weights import read_weights


def check_weights(
    source: str, arch: str | None, output: str | None = None, classes: int | None = None
) -> dict[str, Any]:
    """With an `output`, writes them there for --pretrained. Otherwise they are for --resume."""
    weights = read_weights(source, arch, needs_head=not output)
    if not output and classes not in (None, weights.outputs):
        raise UsageError(
            f"{source} has {weights.outputs:,} outputs, and the data has {classes:,} classes",
            "give it as --pretrained, which puts a new head on it",
        )
    if output:
        write_tensors(as_checkpoint(weights), Path(output))
    return weights.about
