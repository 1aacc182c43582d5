"""`resume`: continues a run."""

from typing import Annotated

from typer import Option

from imagenet18.cli.options import (
    Detach,
    Flags,
    Given,
    Json,
    RunName,
    Yes,
    declared,
    flags_for,
    flags_to_find_runs,
    in_scope,
    read_options,
    split_at_dashes,
    with_flags,
)
from imagenet18.cli.terminal import (
    Terminal,
    raise_unless_well,
    run_on_screen,
    show_outcome,
    show_status,
)
from imagenet18.declarations import OnResume, Scope
from imagenet18.errors import UsageError
from imagenet18.providers import load_options
from imagenet18.recipe.settings import MAX_EPOCHS
from imagenet18.runs import controller
from imagenet18.runs.observe import observe_afresh
from imagenet18.runs.registry import find_run
from imagenet18.text import say

_CHANGEABLE = {
    name: "as before"
    for name, each in declared().items()
    if each.on_resume in (OnResume.MAY_CHANGE, OnResume.NEW_MACHINES)
}


@with_flags(flags_for(_CHANGEABLE, None, **_CHANGEABLE) | flags_to_find_runs())
def resume(
    given: Given,
    run: RunName = None,
    when_needed: Annotated[
        bool, Option("--when-needed", help="Do nothing unless the run is lost, as for cron.")
    ] = False,
    extra_epochs: Annotated[
        int | None,
        Option(
            min=1, max=MAX_EPOCHS, help="Train on for up to this many epochs, each like the last."
        ),
    ] = None,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
    trainer_flags: Flags = None,
) -> None:
    """Continue a stopped, failed or lost run from its newest checkpoint.

    Options that are left out stay as they were, and so do the trainer's flags. With
    --extra-epochs, a run that has succeeded trains on.

    \b
    Example: imagenet18 resume imagenet-16 --machines 8
    """
    run, flags = split_at_dashes(run, trainer_flags)
    where = read_options(given.only(in_scope(Scope.FIND)))
    found = find_run(run, load_options(where))
    if extra_epochs and found.options.script:
        raise UsageError(
            "--extra-epochs is for the built-in trainer", "give the script's own flags"
        )
    flags += ["--extra-epochs", str(extra_epochs)] if extra_epochs else []
    seen = observe_afresh(found)
    if when_needed and not controller.needs_resuming(found, seen.state):
        if json:
            return show_status(found, json)
        return say(f"Nothing to do: {found.name} is {seen.state}.")
    controller.check_resumable(found, seen, flags)
    region = found.handle.region
    if region and "region" in given.typed and where["region"] != region:
        fix = "leave --region out, since it only says where to look for a run"
        raise UsageError(f"{found.name} cannot move from {region}", fix)
    changes = given.only(_CHANGEABLE).values
    stated = [name for name in changes if changes[name] != ""]  # "" takes one back
    changes |= read_options(given.only(stated), found.record.provider)
    plan = controller.plan_next_attempt(found, changes, flags, Terminal(yes))
    run_on_screen(found, plan, detach)
    show_outcome(found, json)
    return raise_unless_well(found)
