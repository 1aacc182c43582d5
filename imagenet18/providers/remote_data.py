"""Counts the images of a dataset that is not on this computer, so that the plan can fit it."""

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.formats.pack import Manifest
from imagenet18.paths import ON_NODE
from imagenet18.plan.fleet import DataSize
from imagenet18.plan.options import Options
from imagenet18.providers.accounts import has_cloud_credentials
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, open_store

# Prints a pack's manifest, or else the number of files in the class folders under train/.
_COUNT = f"""
case $0 in "~/"*) cd ~/"${{0#"~/"}}" ;; *) cd -- "$0" ;; esac || exit
cat {pack.FILE} 2>/dev/null || {{
  files=$(timeout 20 find -L train -mindepth 2 -type f ! -name '.*' -printf .) && echo ${{#files}}
}}
"""


def size_in_store(options: Options) -> DataSize | None:
    """Reads the manifest of a pack at a URL, if this computer has credentials for it."""
    values, url = options.values(), options.data or ""
    if is_url(url) and has_cloud_credentials(options):
        with ignoring(Error):
            raw = open_store(url, values.get("profile"), values.get("region")).read(pack.FILE)
            return _size_of(raw, url)
    return None


def size_on_node(options: Options, connection: Connection) -> DataSize | None:
    """Measures `node:PATH`, if it is a pack, or class folders that can be listed in 20 s."""
    if (data := options.data or "").startswith(ON_NODE) and not options.reading():
        with ignoring(Error):
            said = connection.run(["sh", "-c", _COUNT, data.removeprefix(ON_NODE)]).stdout
            if said.strip().isdigit():
                return DataSize(int(said)) if int(said) else None
            return _size_of(said, data)
    return None


def _size_of(raw: bytes, origin: str) -> DataSize | None:
    manifest = Manifest.decode(raw, origin)
    return DataSize.of_pack(manifest) if manifest else None
