"""The runs that this computer knows: one folder each, under the state folder."""

import itertools
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from imagenet18.errors import Error, UsageError, suggest
from imagenet18.formats import locks, record
from imagenet18.runs.run import Run


def home() -> Path:
    if chosen := os.environ.get("IMAGENET18_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "imagenet18")


def folder_of(name: str) -> Path:
    return home() / "runs" / name


def claiming() -> AbstractContextManager[None]:
    """While this is held, no other launch can take a name."""
    return locks.exclusive(home() / "runs.lock")


def unused_name(base: str) -> str:
    names = itertools.chain([base], (f"{base}.{n}" for n in itertools.count(2)))
    return next(name for name in names if not folder_of(name).exists())


def all_runs() -> tuple[list[Run], list[Error]]:
    """Oldest first, and what was wrong with the records that could not be read."""
    runs, problems = [], []
    for path in (home() / "runs").glob(f"*/{record.FILE}"):
        try:
            with suppress(FileNotFoundError):
                runs.append(Run.open(path.parent))
        except Error as error:
            problems.append(error)
    return sorted(runs, key=lambda run: run.record.created), problems


def find_run(name: str | None) -> Run:
    """Left out, the newest. A damaged record might be the newest, so then none is guessed."""
    if name and "/" not in name and os.path.exists(folder_of(name) / record.FILE):  # noqa: PTH110
        return Run.open(folder_of(name))
    runs, problems = all_runs()
    if problems and not name:
        raise Error(problems[0].problem, "name the run that you mean")
    if not runs:
        raise UsageError(f"there are no runs in {home()}", "start one with `imagenet18 launch`")
    if name:
        known = [run.name for run in runs[-20:]]
        raise UsageError(f"there is no run named {name!r}", suggest(name, known))
    return runs[-1]
