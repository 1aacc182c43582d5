"""Files under a folder or a URL."""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from imagenet18.errors import UsageError
from imagenet18.store.base import FileInfo, Store
from imagenet18.store.folder import FolderStore

# Each is a module here, with `open_url(url, profile, region)` and the nodes' `PACKAGES`.
SCHEMES = ("s3",)


def is_url(place: str) -> bool:
    """Tells a store's URL from a path. Raises for a mistyped URL, which would become a folder."""
    found = re.match(rf"(?i)([a-z][a-z\d+.-]*)://|({'|'.join(SCHEMES)}):(/|$)", place)
    if found and not (found[1] in SCHEMES and re.match(r"[^/\s]", place[found.end() :])):
        forms = " or ".join(f"{scheme}://BUCKET/PREFIX" for scheme in SCHEMES)
        raise UsageError(f"{place!r} is not a usable URL", f"write {forms}, or give a path")
    return bool(found)


def open_store(place: str, profile: str | None = None, region: str | None = None) -> Store:
    if not is_url(place):
        return FolderStore(Path(place))
    store: Store = store_module(place).open_url(place, profile, region)
    return store


def store_module(url: str) -> ModuleType:
    return import_module(f"{__name__}.{url.partition(':')[0]}")


def list_data(
    source: str, variants: list[str] | None, profile: str | None = None, region: str | None = None
) -> Iterator[tuple[str, FileInfo, str]]:
    """Yields each file of `--data`: its store, the file, and what its path adds to `source`.

    With a schedule's `variants` that includes the resized copies, such as SOURCE-sz/160.
    Without, `source` may also be one file.
    """
    source = source.rstrip("/")
    parent, _, name = source.rpartition("/")
    if variants is None and not parent.endswith("/"):
        for file in open_store(parent or "/", profile, region).find(name):
            yield parent or "/", file, ""
            return
    for variant in dict.fromkeys(["", *(v for v in variants or [] if v.startswith("-sz/"))]):
        for file in open_store(source + variant, profile, region).walk():
            if ".." not in file.name.split("/"):
                yield source + variant, file, f"{variant}/{file.name.lstrip('/')}"
