"""Finds out what a dataset holds, wherever it is, and whether it needs packing."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.paths import GENERATED_DATA, ON_NODE
from imagenet18.plan.fleet import DataSize, Fleet
from imagenet18.plan.forecast import GENERATED_SIZES
from imagenet18.plan.options import Options
from imagenet18.plan.workload import Data
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, open_store
from imagenet18.training_tools import call_tool

# Prints a pack's manifest, or else the number of files in the class folders under train/.
_COUNT = f"""
case $0 in "~/"*) cd ~/"${{0#"~/"}}" ;; *) cd -- "$0" ;; esac || exit
cat {pack.FILE} 2>/dev/null || {{
  files=$(timeout 20 find -L train -mindepth 2 -type f ! -name '.*' -printf .) && echo ${{#files}}
}}
"""


@dataclass(frozen=True)
class Survey:
    kind: str
    train_images: int
    classes: int | None
    val_images: int | None = None
    warnings: list[str] = field(default_factory=list)
    # The rest are of the pack that must be made, if any, and the two sizes are estimates.
    fingerprint: str = ""
    images: int = 0
    bytes: int = 0


def local_source(fleet: Fleet, data: Data) -> Path | None:
    """Returns where the data is, if that is on this computer."""
    source = data.source if fleet.data_cache else data.unpacked or data.path
    here = source and source not in GENERATED_DATA and not is_url(source)
    return Path(source) if source and here and Path(source).exists() else None


def read_manifest(source: Path) -> Manifest | None:
    path = source / pack.FILE
    return Manifest.decode(path.read_bytes(), source) if path.is_file() else None


def packing_arguments(options: Options, source: Path | str, data: Data) -> dict[str, Any]:
    resolutions = pack.resolutions_for(data.variants or [])
    recipe = {"source": str(source), "resolutions": resolutions, "max_side": options.max_side}
    return recipe | options.reading()


def local_size(options: Options, fleet: Fleet, data: Data) -> DataSize | None:
    """Counts the images of data on this computer. The checks report any that cannot be read."""
    if data.path in GENERATED_SIZES:
        return GENERATED_SIZES[data.path]
    if (
        not fleet.data_cache
        and Path(resized := f"{data.path}{(data.variants or [''])[0]}").is_dir()
    ):
        data = data._replace(path=resized)
    # Data with no validation set is refused, with the advice to hold out a tenth.
    for reading in (options, options.changed(val_fraction=options.val_fraction or 0.1)):
        with ignoring(Error):
            found = survey(reading, fleet, data)
            return DataSize(found.train_images, found.val_images, found.classes) if found else None
    return None


def survey(options: Options, fleet: Fleet, data: Data) -> Survey | None:
    """Returns None for data that is elsewhere, or that has resized copies beside it."""
    if not (source := local_source(fleet, data)):
        return None
    if manifest := read_manifest(source):
        size = DataSize.of_pack(manifest)
        return Survey("a pack", size.train_images, size.classes, size.val_images)
    # The trainer reads resized copies in place, and their full-size folder may be incomplete.
    if not (fleet.data_cache or options.reading()) and Path(f"{source}-sz").is_dir():
        return None
    arguments = packing_arguments(options, source, data) | {"copied": bool(fleet.data_cache)}
    if isinstance(found := _survey(json.dumps(arguments)), Error):
        raise found
    return found


@cache  # a launch plans several times, and a large dataset takes a while to list
def _survey(arguments: str) -> Survey | Error:
    try:
        return Survey(**call_tool("survey", **json.loads(arguments)))
    except Error as error:
        return error


def size_in_store(options: Options) -> DataSize | None:
    """Reads the manifest of a pack at a URL."""
    values, url = options.values(), options.data or ""
    with ignoring(Error):
        raw = open_store(url, values.get("profile"), values.get("region")).read(pack.FILE)
        return _size_of(raw, url)
    return None


def size_on_node(options: Options, connection: Connection) -> DataSize | None:
    """Measures `node:PATH`, if it is a pack, or class folders that can be listed in 20 s."""
    data = options.data or ""
    if data.startswith(ON_NODE) and not options.reading():
        with ignoring(Error):
            said = connection.run(["sh", "-c", _COUNT, data.removeprefix(ON_NODE)]).stdout
            if said.strip().isdigit():
                return DataSize(int(said)) if int(said) else None
            return _size_of(said, data)
    return None


def _size_of(raw: bytes, origin: str) -> DataSize | None:
    manifest = Manifest.decode(raw, origin)
    return DataSize.of_pack(manifest) if manifest else None
