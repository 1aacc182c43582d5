from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_run
from imagenet18.cli.terminal import show_status
from imagenet18.runs.follow import follow_run
from imagenet18.runs.run import Run


@with_run
def status(
    run: Run,
    watch: Annotated[bool, Option("--watch", "-w", help="Show it live until it ends.")] = False,
    json: Json = False,
) -> None:
    """Say how a run is doing, and what it has cost.

    \b
    Example: imagenet18 status imagenet-16 --watch
    """
    if watch:
        from imagenet18.views.live import Screen

        with (screen := Screen(lambda: run.record)).showing():
            screen.watch(follow_run(run, through_restarts=True))
    show_status(run, json)
