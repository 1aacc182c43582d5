"""Packs our code and schedules into the archive that every node gets."""

import io
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries these folders inside the package; a checkout and a node have them beside it.
ROOT = PACKAGE / "_bundle" if (PACKAGE / "_bundle").is_dir() else PACKAGE.parent
FOLDERS = (PACKAGE, ROOT / "training", ROOT / "schedules", ROOT / "setup_scripts")
_SHIPPED = {".py", ".sh", ".txt", ".yaml"}
_NOT_FOR_NODES = ("_bundle", "cli", "plan", "providers", "remote", "runs", "views")  # in PACKAGE


def module_names(package: str) -> list[str]:
    """Lists the models or the optimisers: each public module of that package in `training/`."""
    return sorted(path.stem for path in (ROOT / "training" / package).glob("[!_]*.py"))


@cache
def archive() -> bytes:
    """Returns a tar.gz that depends only on the files' names and contents."""
    import gzip
    import tarfile

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for folder in FOLDERS:
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder.parent)
                is_for_nodes = folder != PACKAGE or name.parts[1] not in _NOT_FOR_NODES
                if path.suffix in _SHIPPED and is_for_nodes:
                    content = path.read_bytes()
                    member = tarfile.TarInfo(name.as_posix())
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), compresslevel=6, mtime=0)
