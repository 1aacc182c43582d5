"""Finds runs: in this computer's state folder, and through the providers that can search."""

import itertools
import os
import time
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from imagenet18.debug import ignoring, run_folder
from imagenet18.errors import Error, UsageError, suggest
from imagenet18.formats import locks
from imagenet18.formats.record import FILE, RunRecord
from imagenet18.formats.transitions import Released, Replaced
from imagenet18.paths import home, runs_folder
from imagenet18.plan.options import Options
from imagenet18.providers import FALLBACK, clouds, load_options, provider_class
from imagenet18.providers.base import Cloud, NotSearchedError, UnusedCloudError
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run, read_record
from imagenet18.text import command, warn


def claiming() -> AbstractContextManager[None]:
    """While this is held, no other command can take a name or start an attempt."""
    home().mkdir(parents=True, exist_ok=True)
    return locks.exclusive(home() / "runs.lock")


def unused_name(base: str) -> str:
    names = itertools.chain([base], (f"{base}.{n}" for n in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(runs_folder() / name))


def all_runs() -> tuple[list[Run], dict[Path, Error]]:
    """Returns the runs, oldest first, and what is wrong with each record that cannot be read."""
    runs, damaged = [], {}
    for path in runs_folder().glob(f"*/{FILE}"):
        try:
            runs.append(Run.open(path.parent))
        except Error as error:
            damaged[path.parent] = error
    return sorted(runs, key=lambda run: run.record.created), damaged


def is_known(name: str) -> bool:
    """True if this computer has a run of that name or id."""
    runs, damaged = all_runs()
    return bool(_pick(runs, name)) or any(folder.name == name for folder in damaged)


def has_given_name(name: str) -> bool:
    """True if a run on this computer was launched with this --name."""
    return any(run.record.options.get("name") == name for run in all_runs()[0])


def salvage(folder: Path) -> Run:
    """Opens a damaged record for what is needed to end its run. The file is left as it is."""
    blank = RunRecord.blank(folder.name, FALLBACK, folder.stat().st_mtime, "its record is damaged")
    record = provider_class(FALLBACK).load(blank, folder)
    with ignoring(Error):
        record = read_record(folder, blank)
    if record.attempts == blank.attempts:  # which attempt is the last is then unknown
        record = replace(record, schedule={}, code=None)
    return Run(folder, record)


def discover(where: Options, quick: bool = False) -> tuple[list[Run], list[Error]]:
    """Searches for runs that this computer lacks, and saves them. Also returns what failed.

    A run that is found under a damaged record's name is returned in its place. A cloud with no
    credentials gives a NotSearchedError, or if it seems unused, an UnusedCloudError. `quick` does
    not search one that seems unused.
    """
    runs, damaged = all_runs()
    known, found, problems = {run.record.id: run for run in runs}, [], list[Error]()
    for provider in clouds(where):
        has_runs = any(run.record.provider == provider.options.provider for run in runs)
        seems_unused = not (has_runs or provider.seems_used())
        if quick and seems_unused:
            continue
        try:
            records, holding, failures = provider.find_runs(set(known))
        except Exception as error:  # the runs that are known here can still be ended
            problems.append(Error(f"{provider.options.provider} could not be searched: {error!r}"))
            continue
        for failure in failures:
            is_unused = seems_unused and isinstance(failure, NotSearchedError)
            problems.append(UnusedCloudError(failure.problem) if is_unused else failure)
        for run_id in holding & known.keys():
            known[run_id].apply(Released(False))
        for record in sorted(records, key=lambda r: (r.id in holding, r.created), reverse=True):
            folder = runs_folder() / (record.run if _is_safe(record.run) else "run")
            if folder in damaged and salvage(folder).record.id in (record.id, folder.name):
                del damaged[folder]
            else:
                folder = runs_folder() / unused_name(folder.name)
                with ignoring(OSError):
                    folder.mkdir(parents=True)
            released = record.released and record.id not in holding
            found.append(Run(folder, replace(record, run=folder.name, released=released)))
            found[-1].apply(Replaced(found[-1].record))
    return found, problems


def find_run(name: str | None, where: Options | None = None, to_end: bool = False) -> Run:
    """Finds a run by name, id or --name, or the newest.

    Providers are asked only if it is not known here. `to_end` accepts a damaged record.
    """
    runs, damaged = all_runs()
    if damaged and not to_end and (not name or runs_folder() / name in damaged):
        error = damaged.get(runs_folder() / (name or ""))  # unnamed, it might be the newest
        raise error or Error(next(iter(damaged.values())).problem, "name the run that you mean")
    run = _pick(runs + [salvage(folder) for folder in damaged if to_end], name)
    if not (run or to_end):  # one to end may be live elsewhere, so for that a search comes first
        run = _pick_by_given_name(runs, name, to_end)
    problems: list[Error] = []
    if not run or run.folder in damaged:
        found, problems = discover(where or load_options({}), quick=not to_end)
        run = _pick(found, run.name if run else name) or run
        run = run or _pick_by_given_name(runs + found, name, to_end)
    problems = [each for each in problems if not isinstance(each, UnusedCloudError)]
    if not run:
        caveat = f" ({problems[0].problem})" if problems else ""
        if known := [n for each in all_runs()[0] for n in (each.name, each.options.name)]:
            fix = suggest(name or "", known, "`imagenet18 ls` lists them")
            raise UsageError(f"there is no run named {name!r}{caveat}", fix)
        raise UsageError(f"there are no runs in {home()}{caveat}", "`imagenet18 launch` starts one")
    for problem in [damaged[run.folder], *problems] if run.folder in damaged else []:
        warn(f"Warning: {problem.problem}")
    run_folder.set(run.folder)
    with ignoring(*([Exception] if to_end else [])):
        run.sync()
    return run


def _pick(runs: list[Run], name: str | None) -> Run | None:
    matching = [run for run in runs if name in (None, run.name, run.record.id)]
    return max(matching, key=lambda run: (run.name == name, run.record.created), default=None)


def _pick_by_given_name(runs: list[Run], name: str | None, to_end: bool) -> Run | None:
    """Of several runs with this --name, reads the newest, and ends only the one that is live."""
    matching = [run for run in runs if name and run.record.options.get("name") == name]
    if len(matching) < 2:
        return next(iter(matching), None)
    for run in matching if to_end else []:
        with ignoring(Exception):  # its record may say that it is live when it has ended
            observe(run)
    matching.sort(key=lambda run: run.record.created)
    chosen = [run for run in matching if not run.record.final] if to_end else matching[-1:]
    if len(chosen) != 1:
        names = ", ".join(run.name for run in matching)
        raise UsageError(f"several runs have the name {name!r}", f"choose among: {names}")
    which = "live" if to_end else "newest"
    warn(f"{len(matching)} runs have the name {name!r}; this is the {which} one, {chosen[0].name}.")
    return chosen[0]


def _is_safe(name: str) -> bool:
    return "/" not in name and name[:1] not in ("", ".")


def kept_run(options: Options) -> Run | None:
    """Returns None without `--on`. Raises unless that run's machines are free to use."""
    name = getattr(options, "on", None)
    if not name:
        return None
    run = find_run(name, options)
    if not observe(run).final or run.is_being_restarted():
        raise UsageError(f"{run.name} is still using its machines", "launch once it has ended")
    if run.record.unsaved and not run.record.released:
        problem = f"the machines of {run.name} hold the only copy of its results"
        raise UsageError(problem, f"first run `{command('fetch', run.name)}`")
    if successor := run.handle.successor:
        raise UsageError(
            f"{successor} has taken the machines of {run.name}", f"give --on {successor}"
        )
    if not run.record.kept_until(time.time()):
        raise UsageError(
            f"{run.name} has no kept machines",
            "leave --on out. --keep 20m keeps a run's machines that long, for one more run",
        )
    return run


def on_kept_machines(options: Options, typed: Collection[str]) -> Options:
    """Fills in the options that `--on` implies."""
    run = kept_run(options)
    if run and isinstance(run.provider, Cloud):
        return run.provider.inherit(run, options, typed)
    return options
