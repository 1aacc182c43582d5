"""Lists the files and links in a folder, with what tells one version of each from another.

It is also sent as source, to whichever Python a node has, from 3.6 on: it imports nothing of ours.
Run so, it takes the folder and the names to skip, and prints JSON.
"""

import errno
import json
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


def stamp(root: str, path: str) -> tuple[int, int, str] | None:
    """Returns a file's size and time, or the target of a link within `root`.

    A link to a file outside counts as that file. Anything else gives None.
    """
    file = Path(root, path)
    try:
        if file.is_symlink():
            target = os.path.relpath(os.path.realpath(file), os.path.realpath(root))
            if target.partition("/")[0] != "..":
                return 0, 0, target
        status = file.stat()
    except OSError as error:
        _raise_unless_gone(error)
        return None
    return (status.st_size, status.st_mtime_ns, "") if stat.S_ISREG(status.st_mode) else None


def stamps(root: str, skipped: Sequence[str]) -> dict[str, tuple[int, int, str]]:
    """Stamps all that is under `root`, less the folders with a `skipped` name."""
    root, found = root.rstrip("/"), {}
    for parent, folders, files in os.walk(root, onerror=_raise_unless_gone):
        folders[:] = [name for name in folders if name not in skipped]
        prefix = (parent + "/")[len(root) + 1 :]
        for name in folders + files:  # a link to a folder is among the folders
            version = stamp(root, prefix + name)
            if version:
                found[prefix + name] = version
    return found


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in _GONE:
        raise error


if __name__ == "__main__":
    try:
        json.dump(stamps(sys.argv[1], sys.argv[2:]), sys.stdout)
    except OSError as problem:
        sys.exit(str(problem))
