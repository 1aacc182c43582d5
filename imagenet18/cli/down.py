from contextlib import suppress
from typing import Annotated

from typer import Option

from imagenet18.cli.options import WHERE, RunName, Yes, with_options
from imagenet18.cli.terminal import Terminal
from imagenet18.errors import Error, UsageError
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.runs import registry, stop
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import say, warn


@with_options(WHERE)
def down(
    where: Options,
    run: RunName = None,
    every: Annotated[bool, Option("--all", help="All your runs, in every enabled region.")] = False,
    purge: Annotated[
        bool, Option("--purge", help="Delete the results too, here and in S3.")
    ] = False,
    yes: Yes = False,
) -> None:
    """End a run at once, and remove all that was made for it.

    \b
    Example: imagenet18 down --all
    """
    if every and run:
        raise UsageError("--all and a run's name contradict each other", "keep one of them")
    runs, problems = _all_runs(where, purge) if every else ([registry.find_run(run, where)], [])
    risks = [risk for each in runs if (risk := _risk(each, purge))]
    for risk in risks:
        warn(f"Warning: {risk}")
    if risks:
        Terminal(yes).confirm("Go on?")

    def take_down(each: Run) -> None:
        try:
            stop.down(each, warn, purge)
            say(f"{each.name} is down" + (", and its results are deleted" if purge else ""))
        except Error as error:
            problems.append(error)

    in_parallel(take_down, runs)
    if problems:
        raise Error("\n".join(map(str, problems)))
    if not runs:
        say("Nothing is up.")


def _all_runs(where: Options, purge: bool) -> tuple[list[Run], list[Error]]:
    problems = registry.learn_from_the_cloud(where)
    runs, unreadable = registry.all_runs()
    in_parallel(Run.sync, runs, width=8)
    here = [run for run in runs if where.region in (None, run.record.cloud.get("region"))]
    return [run for run in here if purge or not run.record.released], problems + unreadable


def _risk(run: Run, purge: bool) -> str | None:
    with suppress(Error):  # not knowing must not stand in the way of ending it
        observe(run)
    if purge:
        return f"{run.name}'s checkpoints and logs will be deleted"
    if not run.record.final:
        return f"{run.name} is live: work since its last checkpoint will be lost; `stop` saves it"
    if run.record.unsaved and not run.record.released:
        return f"{run.name}'s results have not reached S3; `fetch` can get them from its nodes"
    return None
