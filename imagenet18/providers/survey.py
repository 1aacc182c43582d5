"""Finds a dataset on this computer, and counts the images of one that is elsewhere."""

from pathlib import Path
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.paths import GENERATED_DATA, ON_NODE
from imagenet18.plan.fleet import DataSize, Fleet
from imagenet18.plan.options import Options
from imagenet18.plan.workload import Data
from imagenet18.providers import clouds
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, open_store

# Prints a pack's manifest, or else the number of files in the class folders under train/.
_COUNT = f"""
case $0 in "~/"*) cd ~/"${{0#"~/"}}" ;; *) cd -- "$0" ;; esac || exit
cat {pack.FILE} 2>/dev/null || {{
  files=$(timeout 20 find -L train -mindepth 2 -type f ! -name '.*' -printf .) && echo ${{#files}}
}}
"""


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


def size_in_store(options: Options) -> DataSize | None:
    """Reads the manifest of a pack at a URL, if this computer seems to have credentials."""
    values, url = options.values(), options.data or ""
    if not (is_url(url) and any(cloud.seems_used() for cloud in clouds(options))):
        return None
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
