"""Opens whatever DATA names."""

import os
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.recipe.schedule import MIN_BATCH, Epoch
from training.data import folders, generated
from training.data.source import Dataset, Part

_FEW_STEPS = 10
_GENERATED = {"demo": generated.open_demo, "synthetic": generated.open_synthetic}


def open_for_training(location: str, epochs: tuple[Epoch, ...]) -> Dataset:
    """Opens every phase's data now, so that none is found wanting after an hour."""
    wanted: set[Part] = {("train", epoch.data.trndir) for epoch in epochs}
    wanted |= {("validation", epoch.data.valdir) for epoch in epochs}
    if location in _GENERATED:
        dataset = _GENERATED[location](wanted)
    else:
        dataset = folders.open_folders(_root(location), wanted)

    images = dataset.count("train")
    if len(dataset.classes) < 2 or images < MIN_BATCH:
        raise UsageError(
            f"{location} has only one class, {dataset.classes[0]!r}",
            "if that is a wrapper around the class folders, move them up out of it",
        )
    widest = max(epochs, key=lambda epoch: epoch.global_batch)
    if (steps := widest.steps(images)) < _FEW_STEPS:
        dataset.warnings.append(
            f"{images:,} images make only {steps} step{'s' * (steps > 1)} an epoch at a global "
            f"batch of {widest.global_batch:,}; a schedule with a smaller bs would learn more"
        )
    return dataset


def open_for_scoring(location: str) -> Dataset:
    if location in _GENERATED:
        return _GENERATED[location]([("validation", "")])
    return folders.open_for_scoring(_root(location))


def _root(location: str) -> Path:
    # Links are not resolved: the resized copies stand beside the name that the user gave.
    return Path(os.path.normpath(Path(location).expanduser().absolute()))
