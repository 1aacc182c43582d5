"""Parquet shards as Hugging Face writes them: a column of images, and one of labels."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from math import isnan
from typing import Any, NamedTuple

from imagenet18.errors import UsageError
from imagenet18.text import warn
from training.data import names
from training.data.names import imagenet_classes, is_imagenet
from training.data.trees import Tree
from training.packing.columns import choose_label_column, is_usual_heading
from training.packing.layout import SHARD_STEM, Layout, Sample, Source
from training.packing.tars import WORDNET_ID

_PATTERNS = SHARD_STEM + r"\.parquet", r"[^/]*\.parquet"
_ROWS_AT_ONCE = 64


class _Shard(NamedTuple):
    rows: int
    image: str  # the two columns' names
    label: str
    classes: list[str]  # what its labels number, if it says
    has_splits: bool
    nested: list[str]  # columns of lists or records, if the classes may be in one of them


def parquet_shards(source: Source) -> Layout | None:
    if not (splits := source.splits(*_PATTERNS)):
        return None
    tree, files = source.tree, [*splits["train"], *splits["validation"]]
    first = source.shards(*_PATTERNS)["train"][:1]  # it orders the classes, in scoring too
    column = source.options.label_column
    shards = {path: _describe(tree, path, column) for path in dict.fromkeys(first + files)}
    # Splits that were saved apart number their classes apart. The training set's order stands.
    lists = list(dict.fromkeys(tuple(shard.classes) for shard in shards.values() if shard.classes))
    listed = list(lists[0] if len(lists) == 1 else dict.fromkeys(n for each in lists for n in each))
    number_of, renumbered = {name: n for n, name in enumerate(listed)}, len(lists) > 1

    warn_once = cache(warn)  # a shard is read more than once

    def samples(split: str) -> Iterator[Sample]:
        for path in splits[split]:
            shard, unlabelled = shards[path], []
            for name, label, image in _rows(tree, path, shard):
                if label is None:
                    if not source.options.skip_bad:
                        raise _no_label(name, tree.where(path), source.options.scoring)
                    unlabelled.append(name)
                    continue
                if renumbered and shard.classes:
                    label = shard.classes[label]
                label = number_of.get(label, label)  # a shard may have the names themselves
                if hints := WORDNET_ID.findall(name):
                    layout.class_names[str(label)] = hints[-1]
                yield Sample(f"{path}/{name}", str(label), 1, partial(bytes, image))
            if unlabelled:
                warn_once(f"Skipped rows of {path} that have no label: {names.some(unlabelled)}")

    rows = sum(shard.rows for shard in shards.values())
    layout = Layout("Parquet shards", tree, samples, rows, lambda: files)
    layout.train_images = sum(shards[path].rows for path in splits["train"])
    if shards[files[0]].has_splits and source.options.val_fraction:
        layout.warnings.append(f"the column split of {files[0]} is ignored: all its rows are used")
    if nested := shards[files[0]].nested:
        layout.warnings.append(
            f"the classes are taken from the column {shards[files[0]].label} of {files[0]}, "
            f"as these hold several values in each row: {names.some(nested)}"
        )
    known = _wordnet_ids(source) or (imagenet_classes() if is_imagenet(listed) else listed)
    layout.class_names |= {str(label): name for label, name in enumerate(known)}
    if renumbered or shards[files[0]].label != "label":
        layout.version = json.dumps([shards[files[0]].label, listed])
    return layout


def _no_label(name: str, place: str, scoring: bool) -> UsageError:
    otherwise = "" if scoring else "; or leave unlabelled test shards out, and add --val-fraction"
    return UsageError(
        f"{name} in {place} has no label: it is empty, negative, or past the named classes",
        f"add --skip-bad{otherwise}",
    )


def _describe(tree: Tree, path: str, wanted: str | None) -> _Shard:
    from pyarrow import types

    with _opened(tree, path) as table:
        schema, rows = table.schema_arrow, table.metadata.num_rows
    features = {}
    with suppress(KeyError, ValueError, TypeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    classes = {k: v["names"] for k, v in features.items() if isinstance(v, dict) and "names" in v}
    images = [c.name for c in schema if re.match(r"(large_)?binary|struct<.*bytes: ", str(c.type))]
    images = [name for name in ("image", "img") if name in images][:1] or images
    if len(images) != 1:
        raise UsageError(
            f"{tree.where(path)} needs one column of image files' bytes, and has {len(images)}; "
            f"its columns are {names.some(schema.names, 12)}",
            "name the images' column `image`",
        )
    others = [c.name for c in schema if c.name not in images and not types.is_nested(c.type)]
    wanted = wanted or ("label" if "label" in others else None)
    declared = [name for name in others if name in classes]
    if len(declared) == 1:
        wanted = wanted or declared[0]
    certain = wanted or any(map(is_usual_heading, others))
    nested = [] if certain else [name for name in schema.names if name not in (*images, *others)]
    if listed := next(filter(is_usual_heading, nested), None):
        raise UsageError(
            f"in {tree.where(path)}, the column {listed} holds several values in each row",
            "write one class for each image, or name another column with --label-column",
        )
    label = choose_label_column(others, declared, wanted, tree.where(path))
    return _Shard(rows, images[0], label, classes.get(label, []), "split" in others, nested)


def _rows(tree: Tree, path: str, shard: _Shard) -> Iterator[tuple[str, Any, bytes]]:
    """Yields each row's name, its label or None, and its image."""
    with _opened(tree, path) as table:
        columns = [shard.image, shard.label]
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image, label = row[shard.image], row[shard.label]
            image = image if isinstance(image, dict) else {"bytes": image}
            # This is pandas' type for whole numbers, if any are missing.
            if isinstance(label, float) and isnan(label):
                label = None
            elif isinstance(label, float) and label.is_integer():
                label = int(label)
            name = image.get("path") or f"row-{number:09}"
            beyond = shard.classes and not (isinstance(label, int) and label < len(shard.classes))
            missing = str(label).startswith("-") or not str(label).strip() or beyond
            yield name, None if missing else label, image["bytes"] or b""


def _wordnet_ids(source: Source) -> list[str]:
    for path in source.matching(r"classes\.py")[:1]:  # read as text, never run
        with source.tree.open(path) as file:
            return list(dict.fromkeys(WORDNET_ID.findall(file.read().decode(errors="replace"))))
    return []


@contextmanager
def _opened(tree: Tree, path: str) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with tree.open(path) as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(
            f"{tree.where(path)} is cut short or damaged: {error}", "download it again"
        ) from error
