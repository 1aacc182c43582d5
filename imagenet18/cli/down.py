from typing import Annotated

from typer import Option

from imagenet18.cli.options import RunName, Yes, with_options
from imagenet18.cli.terminal import Terminal
from imagenet18.debug import ignoring, run_folder
from imagenet18.errors import Error, UsageError
from imagenet18.formats.states import State
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options, Scope
from imagenet18.providers.accounts import NotSearchedError
from imagenet18.runs import registry, stop
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import say, warn


@with_options(Scope.FIND)
def down(
    where: Options,
    run: RunName = None,
    every: Annotated[bool, Option("--all", help="All your runs, in every enabled region.")] = False,
    purge: Annotated[bool, Option("--purge", help="Delete the results too, everywhere.")] = False,
    yes: Yes = False,
) -> None:
    """End a run at once, and remove all that was made for it.

    \b
    Example: imagenet18 down --all
    """
    if every and run:
        raise UsageError("--all and a run's name contradict each other", "keep one of them")
    runs, problems = (
        _all_runs(where, purge) if every else ([registry.find_run(run, where, True)], [])
    )
    if risks := list(filter(None, in_parallel(lambda each: _risk(each, purge), runs))):
        warn("\n".join(f"Warning: {risk}" for risk in risks))
        Terminal(yes).confirm("Go on?")

    def take_down(each: Run) -> None:
        run_folder.set(each.folder)
        try:
            stop.down(each, warn, purge)
        except Exception as error:  # whatever went wrong, the other runs must still go down
            known = isinstance(error, Error | OSError)
            problems.append(
                Error(f"{each.name} may not be down: {error if known else repr(error)}")
            )
            return
        logdirs = {n.results for n in each.record.nodes if not n.results.startswith(f"{n.folder}/")}
        left = f", but for those in its --logdir, {min(logdirs)}" if logdirs else ""
        say(f"{each.name} is down" + (f", and its results are deleted{left}" if purge else ""))
        if each.write_error and not purge:
            warn(f"Warning: {each.name}'s record is not updated: {each.write_error}")

    in_parallel(take_down, runs)
    unsearched = [each for each in problems if isinstance(each, NotSearchedError)]
    for each in unsearched:
        warn(f"Warning: {each.problem}.")
    if failures := [each for each in problems if each not in unsearched]:
        raise Error("\n".join(map(str, failures)))
    if not runs:
        say("Nothing is up that this computer knows of." if unsearched else "Nothing is up.")


def _all_runs(where: Options, purge: bool) -> tuple[list[Run], list[Error]]:
    found, problems = registry.discover(where)
    known, damaged = registry.all_runs()
    for error in damaged.values():
        warn(f"Warning: {error.problem}. Machines that only it names cannot be found.")
    runs = {run.folder: run for run in (*map(registry.salvage, damaged), *known, *found)}.values()
    region = where.values().get("region")
    here = [run for run in runs if region in (None, run.handle.region)]
    in_parallel(_sync, here, width=8)
    return [
        run for run in here if purge or run.handle.leftovers or not run.record.released
    ], problems


def _sync(run: Run) -> None:
    with ignoring(Exception):
        run.sync()


def _risk(run: Run, purge: bool) -> str | None:
    with ignoring(Exception):  # not knowing must not stand in the way of ending it
        observe(run)
    if purge:
        return f"{run.name}'s checkpoints and logs will be deleted"
    if run.record.state == State.QUEUED:
        return f"{run.name} is queued, and will not start"
    if not run.record.final:
        return f"{run.name} is live: work since its last checkpoint will be lost; `stop` saves it"
    if run.record.unsaved and not run.record.released:
        return f"{run.name}'s results have not reached S3; `fetch` can get them from its nodes"
    return None
