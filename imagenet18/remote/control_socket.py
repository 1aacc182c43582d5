"""Finds the sockets of OpenSSH's control masters: the user's own, and those that we start."""

import hashlib
import os
import stat
import subprocess
from pathlib import Path

from imagenet18.errors import UsageError

_CHECK_SECONDS = 5


def private_path(login: str) -> Path:
    """Returns where our master for a login listens. It is short, as a socket's path must be."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    parent = Path(runtime if os.access(runtime, os.W_OK) else "/tmp")
    name = hashlib.sha256(os.fsencode(login)).hexdigest()[:24]
    return parent / f"imagenet18-ssh-{os.getuid()}" / name


def make_folder(path: Path) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(path.parent):
        raise UsageError(
            f"{path.parent} is open to other users, who could take over a login",
            "remove it, or set XDG_RUNTIME_DIR to a folder of your own",
        )


def find_live(ours: Path, users: str | None) -> str | None:
    """Returns the socket of a master that is running."""
    paths = (str(ours) if _is_private(ours.parent) else None, users)
    return next((path for path in paths if path and _answers(path)), None)


def _is_private(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    return found.st_uid == os.getuid() and found.st_mode & 0o170077 == stat.S_IFDIR


def _answers(path: str) -> bool:
    if not os.access(path, os.F_OK):
        return False
    check = ["ssh", "-F", os.devnull, "-S", path.replace("%", "%%"), "-O", "check", "unused"]
    try:
        return not subprocess.run(
            check, input=b"", capture_output=True, timeout=_CHECK_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:
        return False
