"""Inspects and places the files and links of a script's results, on a node or on this computer."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from imagenet18.formats.files import replacing
from imagenet18.formats.outputs import Stamp
from imagenet18.store.base import Store


def stamp_of(root: Path, path: str) -> Stamp | None:
    """Stamps a file, or a link within `root`. A link to a file outside counts as that file."""
    file = root / path
    with suppress(OSError):
        if file.is_symlink():
            target = os.path.relpath(os.path.realpath(file), os.path.realpath(root))
            if target.partition("/")[0] != "..":
                return Stamp(0, 0, target)
        if file.is_file():
            return Stamp((status := file.stat()).st_size, status.st_mtime_ns)
    return None


def move_obstacle(root: Path, path: str, aside: Path) -> None:
    """Moves into `aside` a folder that has the file's name, or a file or link with a parent's."""
    for part in (*reversed(Path(path).parents[:-1]), Path(path)):
        found = root / part
        is_folder = found.is_dir() and not found.is_symlink()
        if os.path.lexists(found) and is_folder == (part == Path(path)):
            aside.mkdir(parents=True, exist_ok=True)
            found.rename(Path(tempfile.mkdtemp(prefix="", dir=aside), part.name))


def place(store: Store, name: str, root: Path, path: str, stamp: Stamp) -> None:
    """Downloads a file or makes a link, unless it is there already."""
    file = root / path
    if stamp_of(root, path) == stamp:
        return
    if stamp.link:
        with replacing(file) as tmp:
            tmp.symlink_to(os.path.relpath(root / stamp.link, file.parent))
    else:
        store.download(name, file)
        os.utime(file, ns=(stamp.modified_ns, stamp.modified_ns))
