"""Opens the images that `eval` scores, in any layout."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.paths import GENERATED_DATA
from training.data import names, pictures
from training.data.classes import Listing
from training.data.datasets import open_parts
from training.data.folders import index_images
from training.data.packed import read_manifest
from training.data.source import Dataset, Part
from training.data.trees import Disk
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise

_PART: Part = ("validation", "")


@contextmanager
def open_for_scoring(location: str, options: ReadOptions) -> Iterator[Dataset]:
    """Yields the validation set, or if there are no splits, every image."""
    if location in GENERATED_DATA or read_manifest(Path(location)):
        if options.labels or options.val_on_test:
            raise UsageError(
                f"{location} has its own labels and splits", "give its source as --data"
            )
        yield open_parts(location, {_PART})
        return
    layout = recognise(location, options)
    with tempfile.TemporaryDirectory(prefix="imagenet18-") as scratch:
        listing: Listing = {}
        for number, sample in enumerate(layout.samples("validation")):
            path = layout.tree.where(sample.name)
            if sample.read or not isinstance(layout.tree, Disk):  # the loader needs files
                path = f"{scratch}/{number}-{Path(sample.name).name[-100:]}"
                Path(path).write_bytes(sample.content(layout.tree))
            if options.skip_bad and (problem := _decoding_error(path, sample.name)):
                layout.warnings.append(f"skipped {problem}")
            else:
                listing.setdefault(sample.key, []).append(path)
        if not listing:
            raise UsageError(f"{location} has no validation image that can be read")
        keys = names.in_label_order(listing)
        classes = [layout.class_names.get(key, key) for key in keys]
        yield Dataset(classes, {_PART: index_images(Path(), listing, keys)}, layout.warnings)


def _decoding_error(path: str, name: str) -> str | None:
    try:
        pictures.read_rgb(path, name)
    except pictures.DamagedImageError as error:
        return error.problem
    return None
