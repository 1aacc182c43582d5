"""Makes a dataset on a cluster's file system readable by the trainer, from inside a job."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats import pack
from imagenet18.formats.files import replacing
from training.packing.layout import ReadOptions
from training.tools.forecast import forecast
from training.tools.prepare import prepare


def link_or_pack(source: str, link: str, packs: str, **recipe: Any) -> dict[str, Any]:
    """Links to the data if it can be read in place, and otherwise to a pack of it in `packs`."""
    path, links = Path(source).expanduser(), Path(link).parent.resolve()
    if (links / Path(link).name).exists():  # an earlier attempt has done it
        return {}
    links.mkdir(parents=True, exist_ok=True)
    if Path(f"{path}-sz").is_dir() and not recipe.keys() & vars(ReadOptions()).keys():
        _link(f"{link}-sz", f"{path}-sz")
    elif not path.exists():
        raise UsageError(f"there is no {path} on this node", "give a path that all nodes share")
    elif not (path / pack.FILE).is_file():
        found = forecast(str(path), copied=False, **recipe)
        if mark := found.get("fingerprint"):
            path = _pack(path, Path(packs, mark[:16]).resolve(), links / "unfinished", recipe)
    _link(link, str(path))
    return {}


def _pack(source: Path, destination: Path, draft: Path, recipe: dict[str, Any]) -> Path:
    """Packs in the run's own folder first, since no lock could keep two jobs apart."""
    if not destination.exists():
        prepare(str(source), str(draft), **recipe)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            draft.rename(destination)
        if not destination.exists():
            return draft
        shutil.rmtree(draft, ignore_errors=True)  # another job was first
    return destination


def _link(link: str, target: str) -> None:
    with replacing(Path(link)) as tmp:
        tmp.symlink_to(target)
