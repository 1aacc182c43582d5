from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import Json, RunNames, Yes, with_options
from imagenet18.cli.selection import OlderThan, Selection, States
from imagenet18.cli.terminal import Terminal
from imagenet18.debug import ignoring, run_folder
from imagenet18.errors import Error, UsageError
from imagenet18.formats.states import State
from imagenet18.json_output import error_keys, print_json
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options, Scope
from imagenet18.providers import provider_class
from imagenet18.providers.accounts import NotSearchedError
from imagenet18.runs import registry, stop
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import say, warn


@with_options(Scope.FIND)
def down(
    where: Options,
    names: RunNames = None,
    every: Annotated[bool, Option("--all", help="End all your runs, wherever they are.")] = False,
    state: States = None,
    older_than: OlderThan = None,
    purge: Annotated[bool, Option("--purge", help="Delete the results too, everywhere.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """End runs at once, and remove all that was made for them but their results.

    With no RUN, --state and --older-than choose among all your runs.

    \b
    Example: imagenet18 down --state failed --older-than 7d --purge
    """
    if every and names:
        raise UsageError("--all and a run's name contradict each other", "keep one of them")
    selection = Selection.of(state, older_than)
    if is_sweep := every or (selection and not names):
        runs, problems = _all_runs(where, purge, quick=not every)
    else:
        asked: Sequence[str | None] = names or [None]
        named = [registry.find_run(name, where, True) for name in asked]
        runs, problems = list({run.folder: run for run in named}.values()), []
    in_parallel(_observe, runs)
    if selection:
        matching = [r for r in runs if selection.includes(r.record.state, r.record.created)]
        for run in (run for run in runs if names and run not in matching):
            warn(f"{run.name} is {run.record.state}, and does not match, so it is left as it is.")
        runs = matching
    if is_sweep and not (purge or yes):
        runs = _without_declined_scripts(runs)
    if risks := list(filter(None, (_risk(each, purge) for each in runs))):
        warn("\n".join(f"Warning: {risk}" for risk in risks))
        Terminal(yes).confirm("Go on?")

    def take_down(run: Run) -> dict[str, Any]:
        run_folder.set(run.folder)
        only_folders = is_sweep and not purge and _has_only_folders(run)
        try:
            stop.down(run, warn, purge)
        except Exception as error:  # whatever went wrong, the other runs must still go down
            why = error if isinstance(error, Error | OSError) else repr(error)
            if only_folders:
                warn(f"Warning: {run.name} had ended, and its folders stay on its nodes: {why}")
            else:
                problems.append(Error(f"{run.name} may not be down: {why}"))
            return {"run": run.name, "down": False, "purged": False}
        (warn if json else say)(_describe(run, purge))
        if run.write_error and not purge:
            warn(f"Warning: {run.name}'s record is not updated: {run.write_error}")
        return {"run": run.name, "down": True, "purged": purge}

    outcomes = in_parallel(take_down, runs)
    unsearched = [each for each in problems if isinstance(each, NotSearchedError)]
    for each in unsearched:
        warn(f"Warning: {each.problem}.")
    failures = [str(each) for each in problems if each not in unsearched]
    error = Error("\n".join(failures))
    if json:
        print_json({"runs": outcomes} | (error_keys(error) if failures else {}))
    if failures:
        raise error
    if not (runs or json):
        nothing = "Nothing is up that this computer knows of." if unsearched else "Nothing is up."
        say("No run that is up matches." if selection else nothing)


def _all_runs(where: Options, purge: bool, quick: bool) -> tuple[list[Run], list[Error]]:
    found, problems = registry.discover(where, quick)
    known, damaged = registry.all_runs()
    for error in damaged.values():
        warn(f"Warning: {error.problem}. Machines that only it names cannot be found.")
    runs = {run.folder: run for run in (*map(registry.salvage, damaged), *known, *found)}.values()
    region = where.values().get("region")
    here = [run for run in runs if region in (None, run.handle.region)]
    in_parallel(_sync, here, width=8)
    return [run for run in here if purge or _holds_anything(run)], problems


def _without_declined_scripts(runs: list[Run]) -> list[Run]:
    """Asks about finished scripts, which may have written files that were never fetched."""
    scripts = [run for run in runs if run.options.script and _has_only_folders(run)]
    if not scripts:
        return runs
    names = ", ".join(run.name for run in scripts)
    loss = "files that their scripts wrote outside IMAGENET18_RESULTS"
    if Terminal(yes=False).accepts(f"Remove the nodes' folders of {names}, with any {loss}?"):
        return runs
    warn(f"The nodes' folders of {names} are kept. --yes removes them, with any {loss}.")
    return [run for run in runs if run not in scripts]


def _has_only_folders(run: Run) -> bool:
    return run.record.released and not run.handle.leftovers


def _holds_anything(run: Run) -> bool:
    record = run.record
    has_folders = (
        record.nodes and not record.removed and provider_class(record.provider).leaves_folders
    )
    return bool(has_folders or not _has_only_folders(run))


def _sync(run: Run) -> None:
    with ignoring(Exception):
        run.sync()


def _observe(run: Run) -> None:
    with ignoring(Exception):  # not knowing must not stand in the way of ending it
        observe(run)


def _describe(run: Run, purged: bool) -> str:
    logdirs = {n.results for n in run.record.nodes if not n.results.startswith(f"{n.folder}/")}
    left = f", but for those in its --logdir, {min(logdirs)}" if logdirs else ""
    return f"{run.name} is down" + (f", and its results are deleted{left}" if purged else "")


def _risk(run: Run, purge: bool) -> str | None:
    if purge:
        return f"{run.name}'s checkpoints and logs will be deleted"
    if run.record.state == State.QUEUED:
        return f"{run.name} is queued, and will not start"
    if not run.record.final:
        return f"{run.name} is live: work since its last checkpoint will be lost; `stop` saves it"
    if run.record.unsaved and not run.record.released:
        return f"{run.name}'s results have not reached S3; `fetch` can get them from its nodes"
    return None
