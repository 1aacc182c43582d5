"""Decodes every image, and encodes it at each resolution, on all cores and in order."""

import io
import multiprocessing
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from PIL import Image, ImageOps

from imagenet18.formats.pack import FULL
from imagenet18.signals import die_with_parent
from training.data import pictures, tiles
from training.data.packed import ORIGINAL, RAW, TILED
from training.data.trees import Tree
from training.machine import usable_cores
from training.packing.archives import READ_ERRORS
from training.packing.layout import Sample

_TASK_IMAGES = 16
_RAW_PIXELS = 64 * 64  # JPEG would blur an image this small, and save little
_LONGEST_JPEG_SIDE = 65_000
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class PackOptions:
    resolutions: list[str]
    max_side: int | None = None
    apply_exif: bool = False


class Record(NamedTuple):
    data: bytes
    kind: int
    width: int
    height: int


class Encoded(NamedTuple):
    sample: Sample
    records: list[Record]  # one for each resolution
    damage: str | None


_tree: Tree  # a worker's, inherited when it is forked


@contextmanager
def workers(tree: Tree) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(usable_cores(), context, _start_worker, (tree,))
    try:
        pool.submit(int).result()  # forks them now, from this thread, before any other exists
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def encode_all(
    pool: ProcessPoolExecutor, samples: Iterable[Sample], split: str, recipe: PackOptions
) -> Iterator[Encoded]:
    """Yields the encoded images in order, reading only a little ahead."""
    loaded = (
        (sample._replace(read=None), sample.read() if sample.read else None) for sample in samples
    )
    pending: deque[Future[list[Encoded]]] = deque()
    while task := list(islice(loaded, _TASK_IMAGES)):
        pending.append(pool.submit(_encode_task, task, split, recipe))
        if len(pending) > 2 * usable_cores():
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def encode(raw: bytes, name: str, split: str, recipe: PackOptions) -> list[Record]:
    with pictures.opened(io.BytesIO(raw), name) as opened:
        turn = recipe.apply_exif and opened.getexif().get(_ORIENTATION, 1) != 1
        picture = pictures.to_rgb(ImageOps.exif_transpose(opened) if turn else opened)
    records: dict[tuple[int, int], Record] = {}
    sizes = [_size_at(picture.size, each, recipe.max_side) for each in recipe.resolutions]
    for size in set(sizes):
        if split == "validation" and size == picture.size and not turn:
            records[size] = Record(raw, ORIGINAL, *size)  # validation reads the original
            continue
        resized = picture.resize(size, Image.Resampling.BILINEAR)
        if size[0] * size[1] <= _RAW_PIXELS:
            records[size] = Record(resized.tobytes(), RAW, *size)
        else:
            records[size] = Record(tiles.encode(resized), TILED, *size)
    return [records[size] for size in sizes]


def _size_at(size: tuple[int, int], resolution: str, max_side: int | None) -> tuple[int, int]:
    """Shrinks the short side to `resolution` and the long one to `max_side`. Never enlarges."""
    limits = [(1, 1), (max_side or _LONGEST_JPEG_SIDE, max(size))]
    if resolution != FULL:
        limits.append((int(resolution), min(size)))
    new, old = min(limits, key=lambda limit: limit[0] / limit[1])
    return max(1, size[0] * new // old), max(1, size[1] * new // old)


def _encode_task(
    task: list[tuple[Sample, bytes | None]], split: str, recipe: PackOptions
) -> list[Encoded]:
    done = []
    for sample, raw in task:
        try:
            raw = sample.content(_tree) if raw is None else raw
            done.append(Encoded(sample, encode(raw, sample.name, split, recipe), None))
        except pictures.DamagedImageError as error:
            done.append(Encoded(sample, [], error.problem))
        except READ_ERRORS as error:
            done.append(Encoded(sample, [], f"{sample.name}: {getattr(error, 'strerror', error)}"))
    return done


def _start_worker(tree: Tree) -> None:
    global _tree
    _tree = tree
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a broken pool ends its workers with it
