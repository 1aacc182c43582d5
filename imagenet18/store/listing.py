"""Lists the files and links in a folder, with what tells one version of each from another.

It is also sent as source, to whichever Python a node has, from 3.6 on: it imports nothing of ours.
Run so, it takes the folder and the names to skip, and prints JSON.
"""

import errno
import json
import os
import stat
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Dict, Optional, Sequence, Tuple

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


Stamp = Tuple[int, int, str, bool]


def stamp(root: str, path: str, skipped: Sequence[str] = ()) -> Optional[Stamp]:
    """Returns a file's size, time and execute bit, or the target of a link within `root`.

    A link to a file that is outside or `skipped` counts as that file. Anything else gives None.
    """
    file = Path(root, path)
    try:
        if file.is_symlink():
            target = os.path.relpath(os.path.realpath(file), os.path.realpath(root))
            if target.partition("/")[0] != ".." and not _is_skipped(target, skipped):
                return 0, 0, target, False
        status = file.stat()
    except OSError as error:
        _raise_unless_gone(error)
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, "", bool(status.st_mode & stat.S_IXUSR)


def stamps(root: str, skipped: Sequence[str]) -> Dict[str, Stamp]:
    """Stamps all that is under `root`, less the folders with a `skipped` name.

    One of those that begins with '/' is a pattern, for the files and folders in `root` itself.
    """
    root, found = root.rstrip("/"), {}
    for parent, folders, files in os.walk(root, onerror=_raise_unless_gone):
        prefix = (parent + "/")[len(root) + 1 :]
        folders[:] = [name for name in folders if not _is_skipped(f"{prefix}{name}/", skipped)]
        files = [name for name in files if prefix or not _is_skipped(name, skipped)]
        for name in folders + files:  # a link to a folder is among the folders
            version = stamp(root, prefix + name, skipped)
            if version:
                found[prefix + name] = version
    return found


def _is_skipped(path: str, skipped: Sequence[str]) -> bool:
    parts = path.split("/")
    patterns = [each[1:] for each in skipped if each.startswith("/")]
    in_skipped_folder = any(folder in skipped for folder in parts[:-1])
    return in_skipped_folder or any(fnmatchcase(parts[0], pattern) for pattern in patterns)


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in _GONE:
        raise error


if __name__ == "__main__":
    try:
        json.dump(stamps(sys.argv[1], sys.argv[2:]), sys.stdout)
    except OSError as problem:
        sys.exit(str(problem))
