"""Finds the run whose kept machines `--on` names."""

import time
from collections.abc import Collection

from imagenet18.errors import UsageError
from imagenet18.plan.options import Options
from imagenet18.providers.base import Cloud
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.run import Run
from imagenet18.text import command


def kept_run(options: Options) -> Run | None:
    """Returns None without `--on`. Raises unless that run's machines are free to use."""
    if not (name := getattr(options, "on", None)):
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
    if (run := kept_run(options)) and isinstance(run.provider, Cloud):
        return run.provider.inherit(run, options, typed)
    return options
