"""Hugging Face's Parquet shards: an `image` column of bytes and path, and a `label`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from imagenet18.errors import UsageError
from training.data.trees import Tree
from training.data.wordnet import imagenet_classes
from training.packing.download import Download
from training.packing.layout import Layout, Sample
from training.packing.tars import WORDNET_ID

_ROWS_AT_ONCE = 64


def parquet_shards(download: Download) -> Layout | None:
    if not (shards := download.splits(r"([^/]*[-_])?{}([-_/][^/]*)?\.parquet")):
        return None
    tree = download.tree

    def samples(split: str) -> Iterator[Sample]:
        for shard in shards[split]:
            for number, (image, label) in enumerate(_rows(tree, shard)):
                name = image.get("path") or f"row-{number:09}"
                if label is None or str(label).startswith("-"):
                    problem = f"{name} in {tree.where(shard)} has no label"
                    raise UsageError(problem, "leave test shards out")
                if hints := WORDNET_ID.findall(name):
                    layout.class_names[str(label)] = hints[-1]
                read = partial(bytes, image["bytes"] or b"")
                yield Sample(f"{shard}/{name}", str(label), 1, read)

    files = [*shards["train"], *shards["validation"]]
    rows = 0
    for file in files:
        with _opened(tree, file) as table:
            rows += table.metadata.num_rows
            metadata = table.schema_arrow.metadata or {}
    listed = _class_names(tree, next(iter(download.matching(r"classes\.py")), None), metadata)
    layout = Layout("Parquet shards", tree, samples, rows, lambda: files)
    layout.class_names |= {str(label): name for label, name in enumerate(listed)}
    return layout


def _rows(tree: Tree, shard: str) -> Iterator[tuple[dict[str, Any], Any]]:
    with _opened(tree, shard) as table:
        column = "image" if "image" in table.schema_arrow.names else "img"
        for batch in table.iter_batches(
            _ROWS_AT_ONCE, columns=[column, "label"], use_threads=False
        ):
            yield from ((row[column], row["label"]) for row in batch.to_pylist())


def _class_names(tree: Tree, classes_file: str | None, metadata: dict[bytes, bytes]) -> list[str]:
    if classes_file:  # read as text, never run
        with tree.open(classes_file) as file:
            if found := WORDNET_ID.findall(file.read().decode(errors="replace")):
                return list(dict.fromkeys(found))
    with suppress(KeyError, ValueError, TypeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        listed: list[str] = features["label"]["names"]
        is_imagenet = len(listed) == 1000 and listed[0].startswith("tench")
        return imagenet_classes() if is_imagenet else listed
    return []


@contextmanager
def _opened(tree: Tree, path: str) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with tree.open(path) as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = set(table.schema_arrow.names)
            if "label" not in columns or not columns & {"image", "img"}:
                raise UsageError(f"{tree.where(path)} lacks an `image` or a `label` column")
            yield table
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(
            f"{tree.where(path)} is cut short or damaged: {error}", "download it again"
        ) from error
