from typing import Annotated

from typer import Option

from imagenet18.cli.options import WHERE, Json, RunName, with_options
from imagenet18.plan.options import Options
from imagenet18.runs.follow import follow_events
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.text import print_json
from imagenet18.views.status import print_status


@with_options(WHERE)
def status(
    where: Options,
    run: RunName = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Show it live until it ends.")] = False,
    json: Json = False,
) -> None:
    """Say how a run is doing, and what it has cost.

    \b
    Example: imagenet18 status imagenet-16 --watch
    """
    found = find_run(run, where)
    if watch:
        from imagenet18.views.live import Screen

        with (screen := Screen(lambda: found.record)).showing():
            screen.watch(follow_events(found, through_restarts=True))
    document = status_of(found)
    if json:
        print_json(document)
    else:
        print_status(document)
