"""Fetches and checks the weights that a run is to start from."""

from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from training.checkpoint.files import write_tensors
from training.checkpoint.pretrained import as_checkpoint
from training.checkpoint.weights import read_description, read_weights
from training.data.names import some
from training.devices.base import MEAN, STD


def check_weights(
    source: str,
    arch: str | None,
    output: str | None = None,
    classes: int | None = None,
    normalisation_known: bool = False,
) -> dict[str, Any]:
    """With an `output`, writes them there for --pretrained. Otherwise they are for --resume."""
    weights = read_weights(source, arch, needs_head=not output)
    if not output and classes not in (None, weights.outputs):
        raise UsageError(
            f"{source} has {weights.outputs:,} outputs, and the data has {classes:,} classes",
            "give it as --pretrained, which puts a new head on it",
        )
    if not (output or normalisation_known):  # only the weights are sent, and no file beside them
        beside = read_description(Path(source))
        mean, std = tuple(beside.get("mean", MEAN)), tuple(beside.get("std", STD))
        if (mean, std) != (MEAN, STD):
            flags = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
            raise UsageError(f"{source} has its normalisation in another file", f"add {flags}")
    if broken := [
        name for name, tensor in weights.tensors.items() if not tensor.float().isfinite().all()
    ]:
        raise UsageError(f"{source} has values that are not finite, in {some(broken, 3)}")
    if output:
        write_tensors(as_checkpoint(weights), Path(output))
    return weights.about
