"""Reads a packed dataset by memory map. docs/formats.md describes the files."""

import io
import mmap
import time
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imagenet18.errors import Error, UsageError
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from training.data import pictures, tiles
from training.data.source import Crops, Dataset, Images, Integers, Part, Pixels
from training.data.tiles import harmless_ratio, resize

# How a record holds its image: as a tiled JPEG, as bare RGB, or as the file that it came as.
TILED, RAW, ORIGINAL = range(3)
INDEX = np.dtype(
    [(name, "<u4") for name in ("shard", "length", "width", "height", "label", "kind")]
    + [("offset", "<u8")]
)
_SCRATCH_BYTES = 8 << 20
_VAST_RATIO = 3  # from here on, the JPEG decoder does part of the shrinking


def read_manifest(root: Path) -> Manifest | None:
    path = root / pack.FILE
    if manifest := Manifest.decode(path.read_bytes() if path.is_file() else b"", path):
        return manifest
    if any(root.glob("*.shard")) or (root / pack.UNFINISHED).exists():
        raise UsageError(f"{root} is an unfinished pack", "run the same `data prepare` again")
    return None


def open_pack(root: Path, manifest: Manifest, wanted: Collection[Part]) -> Dataset:
    chosen = {(split, variant): (split, manifest.nearest(variant)) for split, variant in wanted}
    opened = {place: PackedImages(root, manifest, *place) for place in set(chosen.values())}
    parts: dict[Part, Images] = {part: opened[place] for part, place in chosen.items()}
    lacking = sorted(
        {pack.resolution_of(variant) for _, variant in wanted} - set(manifest.resolutions)
    )
    warning = (
        f"the pack has no images of size {' or '.join(lacking)}, so the nearest are resized; "
        "`data prepare --schedule` packs what a schedule needs"
    )
    return Dataset(manifest.classes, parts, [warning] if lacking else [], packed=True)


class PackedImages:
    def __init__(self, root: Path, manifest: Manifest, split: str, resolution: str) -> None:
        self.name = f"{split}-{resolution}"
        self._root = root
        self._harmless = harmless_ratio(resolution)
        self._index_name = pack.index_name(split, resolution)
        self._shard_names = manifest.shards(split, resolution)
        self._shards: dict[int, memoryview] = {}
        self._decoded: tuple[Pixels, Pixels, Integers] | None = None
        for name in (self._index_name, *self._shard_names):
            path = root / name
            if path.exists() and path.stat().st_size != manifest.size([name]):
                raise UsageError(f"{path} is cut short or damaged", "copy or prepare it again")
            if not path.exists() and not self._is_arriving():
                raise UsageError(f"{path} is missing", "copy the whole pack")

    @cached_property
    def labels(self) -> Integers:
        return self._index["label"].astype(np.int64)

    @property
    def decoded_bytes(self) -> int:
        return len(self._index) + int(self._pixel_bytes().sum())

    @property
    def needs_decoding(self) -> bool:
        """False if the images are kept decoded already, or were all packed as bare pixels."""
        return self._decoded is None and bool(self._pixel_bytes().any())

    def keep_decoded_in(self, path: Path) -> None:
        """`path` has `decoded_bytes` of zeros: a flag for each image, and then all their pixels."""
        shared = np.asarray(np.memmap(path, np.uint8, "r+"))
        sizes = self._pixel_bytes()
        self._decoded = shared[: len(sizes)], shared[len(sizes) :], sizes.cumsum() - sizes

    def sizes(self, indices: Integers) -> Integers:
        rows = self._index[indices]
        return np.stack([rows["width"], rows["height"]], axis=1).astype(np.int64)

    def render(self, indices: Integers, crops: Crops, out: Pixels) -> None:
        if crops.resized is not None:  # a score must not depend on how the data is stored
            pictures.paint(map(self.picture, indices), crops, out)
            return
        boxes = crops.boxes
        rows = self._index[indices].tolist()
        for index, row, box, flip, canvas in zip(
            indices.tolist(), rows, boxes.tolist(), crops.flips.tolist(), out, strict=True
        ):
            try:
                self._draw(index, row, box, flip, canvas, crops.smooth)
            except (ValueError, IndexError) as error:
                raise self._damaged(row) from error

    def picture(self, index: int) -> Image.Image:
        row = self._index[index].tolist()
        _, _, width, height, _, kind, _ = row
        record = self._record(row)
        if kind == RAW:
            return Image.frombytes("RGB", (width, height), bytes(record))
        file = io.BytesIO(tiles.jpeg_of(record, width, height) if kind == TILED else record)
        return pictures.read_rgb(file, self._damaged(row).problem)

    def _draw(
        self, index: int, row: Any, box: list[int], flip: bool, canvas: Pixels, smooth: bool
    ) -> None:
        _, _, width, height, _, kind, _ = row
        left, top, right, bottom = box
        ratio = min((right - left) / canvas.shape[1], (bottom - top) / canvas.shape[0])
        if kind == RAW:
            pixels = np.frombuffer(self._record(row), np.uint8).reshape(height, width, 3)
            crop = pixels[top:bottom, left:right]
        elif ratio >= _VAST_RATIO:
            self._draw_from_vast(row, box, ratio, flip, canvas, smooth)
            return
        elif self._decoded:
            crop = self._cached(index, row, *self._decoded)[top:bottom, left:right]
        else:
            crop = tiles.crop(self._record(row), width, height, box, self._scratch)
        resize(crop, canvas, flip, self._harmless, smooth)

    def _cached(
        self, index: int, row: Any, flags: Pixels, store: Pixels, starts: Integers
    ) -> Pixels:
        width = row[2]
        height = row[3]
        start = starts.item(index)
        pixels = store[start : start + width * height * 3]
        if not flags.item(index):  # two workers may both do this, and will write the same bytes
            tiles.decode(self._record(row), width, height, [0, 0, width, height], pixels)
            flags[index] = 1
        return pixels.reshape(height, width, 3)

    def _draw_from_vast(
        self, row: Any, box: list[int], ratio: float, flip: bool, canvas: Pixels, smooth: bool
    ) -> None:
        # The decoder's shrinking adds blur, so to match Pillow more is left for Pillow to do.
        remaining = _VAST_RATIO if smooth else _VAST_RATIO / 2
        shrink = next(factor for factor in (8, 4, 2, 1) if ratio / factor >= remaining)
        pixels, x, y = tiles.decode(self._record(row), row[2], row[3], box, self._scratch, shrink)
        within = (np.array(box) - [x, y, x, y]) / shrink
        pictures.stretch(Image.fromarray(pixels), within.tolist(), flip, canvas)

    def _record(self, row: Any) -> memoryview:
        shard = row[0]
        length = row[1]
        offset = row[6]
        if shard not in self._shards:
            with self._wait_for(self._shard_names[shard]).open("rb") as file:
                self._shards[shard] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        return self._shards[shard][offset : offset + length]

    def _wait_for(self, name: str) -> Path:
        path = self._root / name
        while self._is_arriving() and not path.exists():
            time.sleep(0.2)
        if not path.exists():
            raise Error(f"{path} never arrived")
        return path

    def _is_arriving(self) -> bool:
        return any(self._root.glob(f"{pack.ARRIVING}*"))

    def _damaged(self, row: Any) -> Error:
        shard = self._root / self._shard_names[row[0]]
        return Error(
            f"the image at byte {row[6]} of {shard} is damaged", "run `imagenet18 data check`"
        )

    def _pixel_bytes(self) -> Integers:
        index = self._index
        pixels = index["width"].astype(np.int64) * index["height"]
        return np.where(index["kind"] == TILED, 3 * pixels, 0)

    @cached_property
    def _index(self) -> NDArray[np.void]:
        return np.asarray(np.load(self._wait_for(self._index_name), mmap_mode="r"))

    @cached_property
    def _scratch(self) -> Pixels:
        return np.empty(_SCRATCH_BYTES, np.uint8)

    def __getstate__(self) -> dict[str, Any]:
        """Where workers are spawned and not forked, each maps the files for itself."""
        state = {key: value for key, value in vars(self).items() if key not in ("_index", "labels")}
        return state | {"_shards": {}}
