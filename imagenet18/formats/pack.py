"""A packed dataset's manifest. It is written last, so a pack that has one is complete."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

from imagenet18.errors import UsageError
from imagenet18.formats.files import decode, encode, known_fields

VERSION = 1
FILE = "manifest.json"
FORMAT = "imagenet18-pack"
FULL = "full"
SPLITS = ("train", "validation")
UNFINISHED = ".unfinished"  # says what is being packed here, until the manifest does
# While a file with this prefix is in a pack's folder, a missing shard is on its way.
ARRIVING = ".arriving-"
REPAIR = "copy the pack again, or repeat the `data prepare` that made it"


def index_name(split: str, resolution: str) -> str:
    return f"{split}-{resolution}.index"


def shard_name(split: str, resolution: str, number: int) -> str:
    return f"{split}-{resolution}-{number:05}.shard"


def resolution_of(variant: str) -> str:
    """Maps a schedule's `-sz/160` to a short side of 160, and anything else to full size."""
    found = re.fullmatch(r".*/([1-9]\d{0,3})/?", variant)
    return found[1] if found else FULL


def resolutions_for(variants: Iterable[str]) -> list[str]:
    return sorted(set(map(resolution_of, variants)), key=lambda side: side.zfill(4))


@dataclass(frozen=True)
class Manifest:
    id: str  # changes with any byte of any file
    classes: list[str]
    counts: dict[str, int]  # of each split
    resolutions: list[str]
    files: dict[str, dict[str, Any]]  # each one's `bytes` and `sha256`
    skipped: list[str]
    made_from: dict[str, Any]
    format: str = FORMAT

    def nearest(self, variant: str) -> str:
        """Returns the smallest resolution that is at least what `variant` asks for."""
        wanted = resolution_of(variant)
        sides = [int(side) for side in self.resolutions if side != FULL]
        enough = [side for side in sides if wanted != FULL and side >= int(wanted)]
        if enough or FULL not in self.resolutions:
            return str(min(enough) if enough else max(sides))
        return FULL

    def shards(self, split: str, resolution: str) -> list[str]:
        return sorted(name for name in self.files if name.startswith(f"{split}-{resolution}-"))

    def transfer_order(self, variants: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the files that training needs before it starts, and those that can follow."""
        first, *later = resolutions = list(dict.fromkeys(map(self.nearest, variants)))
        indexes = [index_name(split, each) for each in resolutions for split in SPLITS]
        return (
            indexes + [name for split in SPLITS for name in self.shards(split, first)],
            [name for each in later for split in SPLITS for name in self.shards(split, each)],
        )

    def size(self, names: Iterable[str]) -> int:
        return sum(self.files[name]["bytes"] for name in names)

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes, origin: object) -> Self | None:
        """Returns None if there is no manifest, or if it is some other program's."""
        if FORMAT.encode() not in raw:
            return None
        try:
            manifest = cls(**known_fields(cls, decode(raw, VERSION, origin)))
            manifest.size(manifest.files) + sum(manifest.counts[split] for split in SPLITS)
            safe = all(re.fullmatch(r"\w[\w.-]*", name) for name in (manifest.id, *manifest.files))
        except (TypeError, KeyError) as error:
            raise UsageError(f"{origin} has a damaged manifest: {error}", REPAIR) from error
        if not safe:
            raise UsageError(f"{origin} names a file outside its own folder")
        return manifest
