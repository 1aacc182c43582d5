"""`stop` and `down`: the commands that end runs."""

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import (
    Json,
    OlderThan,
    RunName,
    RunNames,
    Selection,
    States,
    Yes,
    with_options,
)
from imagenet18.cli.terminal import Terminal, show_outcome
from imagenet18.debug import ignoring, run_folder
from imagenet18.declarations import Scope
from imagenet18.errors import Error, UsageError
from imagenet18.formats.states import NodeState, State
from imagenet18.json_output import error_keys, print_json
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.providers.base import NotSearchedError
from imagenet18.runs import registry
from imagenet18.runs import stop as stopping
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.run import Run, read_record
from imagenet18.text import say, warn


@with_options(Scope.FIND)
def stop(where: Options, run: RunName = None, json: Json = False) -> None:
    """Checkpoint a run, end it and give its machines back.

    \b
    Example: imagenet18 stop imagenet-16
    """
    found = find_run(run, where, to_end=True)
    ended = found.record.final and not found.is_being_restarted()
    warn(f"{found.name} had already ended." if ended else f"Stopping {found.name}")
    stopping.stop(found, warn)
    stopping.finalize(found, warn)
    show_outcome(found, json, with_cause=True)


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
    is_sweep = bool(every or (selection and not names))
    if is_sweep:
        runs, problems = _all_runs(where, purge, quick=not every)
    else:
        asked: Sequence[str | None] = names or [None]
        named = [registry.find_run(name, where, True) for name in asked]
        runs, problems = list({run.folder: run for run in named}.values()), []
    known = dict(zip(runs, in_parallel(_observe, runs), strict=True))
    if selection:
        runs = [run for run in runs if _is_selected(run, selection, known[run], bool(names))]
    # Only its name can delete the files of a run whose record cannot be read.
    spared = [run for run in runs if is_sweep and not _is_readable(run)]
    if risks := list(filter(None, (_risk(run, purge and run not in spared) for run in runs))):
        warn("\n".join(f"Warning: {risk}" for risk in risks))
        Terminal(yes).confirm("Go on?")
    waiting: dict[Run, Error] = {}

    def take_down(run: Run, discard: bool = yes) -> dict[str, Any]:
        run_folder.set(run.folder)
        only_folders = is_sweep and not purge and _has_only_folders(run)
        purged = purge and run not in spared
        try:
            if run in spared:
                stopping.end(run, warn)
                warn(f"Warning: the files of {run.name} are kept, since its state is unknown.")
            else:
                stopping.down(run, warn, purged, discard)
        except stopping.FilesWaitingError as error:
            waiting[run] = error
        except Exception as error:  # whatever went wrong, the other runs must still go down
            why = error if isinstance(error, Error | OSError) else repr(error)
            if only_folders:
                warn(f"Warning: {run.name} had ended, and its folders stay on its nodes: {why}")
            else:
                problems.append(Error(f"{run.name} may not be down: {why}"))
        else:
            (warn if json else say)(_describe(run, purged))
            if run.write_error and not purged:
                warn(f"Warning: {run.name}'s record is not updated: {run.write_error}")
            return {"run": run.name, "down": True, "purged": purged}
        return {"run": run.name, "down": False, "purged": False}

    outcomes = dict(zip(runs, in_parallel(take_down, runs), strict=True))
    for run, error in waiting.items():
        if Terminal(yes=False).accepts(f"{run.name}: {error.problem}. Delete them?"):
            outcomes[run] = take_down(run, discard=True)
        else:
            problems.append(Error(f"{run.name} is ended, but {error.problem}", error.fix))
    _report(list(outcomes.values()), problems, bool(selection), json)


def _report(
    outcomes: list[dict[str, Any]], problems: list[Error], chosen: bool, json: bool
) -> None:
    unsearched = [each for each in problems if isinstance(each, NotSearchedError)]
    for each in unsearched:
        warn(f"Warning: {each.problem}.")
    failures = [str(each) for each in problems if each not in unsearched]
    error = Error("\n".join(failures))
    if json:
        print_json({"runs": outcomes} | (error_keys(error) if failures else {}))
    if failures:
        raise error
    if not (outcomes or json):
        nothing = "Nothing is up that this computer knows of." if unsearched else "Nothing is up."
        say("No run that is up matches." if chosen else nothing)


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


def _is_selected(run: Run, selection: Selection, is_known: bool, is_named: bool) -> bool:
    if not is_known:
        warn(f"The state of {run.name} is unknown, so it is left as it is.")
        return False
    matches = selection.includes(run.record.state, run.record.created)
    if is_named and not matches:
        warn(f"{run.name} is {run.record.state}, and does not match, so it is left as it is.")
    return matches


def _is_readable(run: Run) -> bool:
    with ignoring(Error):
        return bool(read_record(run.folder))
    return False


def _has_only_folders(run: Run) -> bool:
    return run.record.released and not run.handle.leftovers


def _holds_anything(run: Run) -> bool:
    record = run.record
    has_folders = record.nodes and not (record.removed or run.handle.output)
    return bool(has_folders or not _has_only_folders(run))


def _sync(run: Run) -> None:
    with ignoring(Exception):
        run.sync()


def _observe(run: Run) -> bool:
    """Returns whether the run's state is known. It can be ended even if not."""
    with ignoring(Exception):
        return set(observe(run).node_states) != {NodeState.UNREACHABLE} and _is_readable(run)
    return False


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
