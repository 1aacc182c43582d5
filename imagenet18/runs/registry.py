"""The runs that this computer knows, one folder each, and those it can learn of from the cloud."""

import itertools
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.errors import Error, UsageError, suggest
from imagenet18.formats import locks, record
from imagenet18.paths import home, runs_folder
from imagenet18.plan.options import Options
from imagenet18.plan.plan import base_name
from imagenet18.providers.aws.account import has_credentials
from imagenet18.runs.run import Run


def folder_of(name: str) -> Path:
    return runs_folder() / name


def claiming() -> AbstractContextManager[None]:
    """While this is held, no other command can take a name or start an attempt."""
    return locks.exclusive(home() / "runs.lock")


def unused_name(base: str) -> str:
    names = itertools.chain([base], (f"{base}.{n}" for n in itertools.count(2)))
    return next(name for name in names if not folder_of(name).exists())


def all_runs() -> tuple[list[Run], list[Error]]:
    """Oldest first, and what was wrong with the records that could not be read."""
    runs, problems = [], []
    for path in runs_folder().glob(f"*/{record.FILE}"):
        try:
            with suppress(FileNotFoundError):
                runs.append(Run.open(path.parent))
        except Error as error:
            problems.append(error)
    return sorted(runs, key=lambda run: run.record.created), problems


def learn_from_the_cloud(where: Options) -> list[Error]:
    """Makes a folder here for each of the caller's AWS runs that has none. Returns what failed."""
    if not (where.profile or where.region or where.output or has_credentials()):
        return []
    from imagenet18.providers.aws.search import find_runs

    known = {run.record.id: run for run in all_runs()[0]}
    try:
        records, holding, problems = find_runs(where, set(known))
    except Error as error:
        return [Error(f"AWS could not be searched: {error.problem}", error.fix)]
    for run_id in holding & known.keys():
        if known[run_id].record.released:  # the tags are the truth
            known[run_id].note(released=False)
    with claiming():
        for found in sorted(records, key=lambda found: found.created):
            name = found.run if _is_safe(found.run) else f"run-{found.machines}"
            if folder_of(name).exists():
                name = unused_name(base_name(str(found.options["name"]), found.machines))
            options = found.options | {"profile": where.profile}
            released = found.released and found.id not in holding
            Run(folder_of(name), replace(found, run=name)).note(options=options, released=released)
    return problems


def find_run(name: str | None, where: Options | None = None) -> Run:
    """By name or id; left out, the newest. The cloud is asked only if this computer has none."""
    if not (run := _known_run(name)):
        problems = learn_from_the_cloud(where or Options())
        if not (run := _known_run(name)):
            raise _not_found(name, problems)
    run.sync()
    return run


def _known_run(name: str | None) -> Run | None:
    if name and _is_safe(name) and os.path.exists(folder_of(name) / record.FILE):  # noqa: PTH110
        return Run.open(folder_of(name))
    runs, problems = all_runs()
    if problems and not name:  # the damaged one might be the newest
        raise Error(problems[0].problem, "name the run that you mean")
    return next((run for run in reversed(runs) if name in (None, run.record.id)), None)


def _not_found(name: str | None, problems: list[Error]) -> UsageError:
    caveat = f" ({problems[0].problem})" if problems else ""
    if known := [run.name for run in all_runs()[0][-20:]]:
        return UsageError(f"there is no run named {name!r}{caveat}", suggest(name or "", known))
    return UsageError(
        f"there are no runs in {home()}{caveat}", "start one with `imagenet18 launch`"
    )


def _is_safe(name: str) -> bool:
    return "/" not in name and name[:1] not in ("", ".")
