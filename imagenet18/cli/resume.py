from typing import Annotated

from typer import Argument, Option

from imagenet18.cli.options import (
    WHERE,
    Detach,
    Hosts,
    Json,
    Machines,
    MaxCost,
    MaxHours,
    RunName,
    Yes,
    split_at_dashes,
    with_options,
)
from imagenet18.cli.terminal import Terminal, carry_out, show_outcome
from imagenet18.paths import absolute
from imagenet18.plan.options import Options
from imagenet18.runs import recovery
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.views.text import print_json, say


@with_options(WHERE)
def resume(
    where: Options,
    run: RunName = None,
    machines: Machines = None,
    hosts: Hosts = None,
    max_cost: MaxCost = None,
    max_hours: MaxHours = None,
    when_needed: Annotated[
        bool, Option("--when-needed", help="Do nothing unless it was lost.")
    ] = False,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
    trainer_flags: Annotated[list[str] | None, Argument(metavar="-- TRAINER FLAGS")] = None,
) -> None:
    """Continue a stopped, failed or lost run from its newest checkpoint.

    Flags after -- go to the trainer, and override those of the launch.

    \b
    Example: imagenet18 resume imagenet-16 --machines 8
    """
    run, trainer_flags = split_at_dashes(run, trainer_flags)
    found = find_run(run, where)
    state = observe(found).state
    if when_needed and not recovery.is_needed(found, state):
        if json:
            print_json(status_of(found))
        else:
            say(f"Nothing to do: {found.name} is {state}.")
        return
    recovery.check_resumable(found, state)
    changes = {
        "machines": machines,
        "hosts": hosts and absolute(hosts),
        "max_cost": max_cost,
        "max_hours": max_hours,
    }
    given = {key: value for key, value in changes.items() if value is not None}
    carry_out(found, recovery.plan_next_attempt(found, given, trainer_flags, Terminal(yes)), detach)
    show_outcome(found, json)
