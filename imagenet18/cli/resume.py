from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import (
    CHANGEABLE,
    WHERE,
    Detach,
    Json,
    RunName,
    TrainerFlags,
    Yes,
    split_at_dashes,
    with_changes,
)
from imagenet18.cli.terminal import Terminal, carry_out, show_outcome
from imagenet18.plan.options import Options
from imagenet18.recipe.settings import MAX_EPOCHS, parse_flags
from imagenet18.runs import recovery
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.text import print_json, say, warn


@with_changes(CHANGEABLE | WHERE)
def resume(
    given: dict[str, Any],
    run: RunName = None,
    when_needed: Annotated[
        bool, Option("--when-needed", help="Do nothing unless it was lost.")
    ] = False,
    extra_epochs: Annotated[
        int | None,
        Option(
            min=1, max=MAX_EPOCHS, help="Repeat the last epoch this often, or until the target."
        ),
    ] = None,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
    trainer_flags: TrainerFlags = None,
) -> None:
    """Continue a stopped, failed or lost run from its newest checkpoint.

    Options that are left out stay as they were, and so do the trainer's flags. With
    --extra-epochs, a run that has succeeded trains on.

    \b
    Example: imagenet18 resume imagenet-16 --machines 8
    """
    run, trainer_flags = split_at_dashes(run, trainer_flags)
    if extra_epochs:
        trainer_flags = [*trainer_flags, "--extra-epochs", str(extra_epochs)]
    found = find_run(run, Options.of(given))
    seen = observe(found)
    if when_needed and not recovery.is_needed(found, seen.state):
        if json:
            print_json(status_of(found))
        else:
            say(f"Nothing to do: {found.name} is {seen.state}.")
        return
    recovery.check_resumable(found, seen, parse_flags(trainer_flags)[0])
    if (region := found.record.cloud.get("region")) and given.get("region", region) != region:
        warn(f"Warning: {found.name} stays in {region}; --region only says where to look for it.")
    changes = {name: value for name, value in given.items() if name in CHANGEABLE}
    plan = recovery.plan_next_attempt(found, changes, trainer_flags, Terminal(yes))
    carry_out(found, plan, detach)
    show_outcome(found, json)
