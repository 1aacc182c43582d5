import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated

from typer import Option

from imagenet18.cli.options import LAUNCH, Json, Yes, with_options
from imagenet18.errors import Error
from imagenet18.plan.options import Options
from imagenet18.providers import get_provider
from imagenet18.runs.fetch import fetch
from imagenet18.runs.follow import follow_events
from imagenet18.runs.planning import plan_launch
from imagenet18.runs.run import Run
from imagenet18.runs.start import start
from imagenet18.runs.status import status_of
from imagenet18.views.plan import plan_document, print_dry_run, print_summary
from imagenet18.views.status import print_status
from imagenet18.views.text import command, print_json, warn


@with_options(LAUNCH)
def launch(
    options: Options,
    dry_run: Annotated[bool, Option(help="Print the plan and each node's command.")] = False,
    detach: Annotated[bool, Option(help="Return once training can go on alone.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Get a fleet, train on it, and bring the model home.

    Flags after -- go to the trainer, and override the schedule's.

    \b
    Example: imagenet18 launch --provider local --machines 2 --data demo
    """
    plan = plan_launch(options)
    if dry_run:
        print_json(plan_document(plan)) if json else print_dry_run(plan)
        return
    get_provider(options.provider).check(plan)
    with redirect_stdout(sys.stderr):
        print_summary(plan)
    run = start(plan, tell=warn)
    if detach:
        warn(_how_to_go_on(run))
    else:
        _follow(run)
    _conclude(run, json)


def _follow(run: Run) -> None:
    from imagenet18.views.live import show_live

    try:
        show_live(follow_events(run), run.record.epochs)
    except KeyboardInterrupt:
        with suppress(OSError):  # after SIGHUP there is no terminal
            warn(_how_to_go_on(run))
        raise
    fetch(run)


def _conclude(run: Run, json: bool) -> None:
    status = status_of(run)
    print_json(status) if json else print_status(status | {"error": None})
    if status["state"] in ("failed", "lost"):
        logs = command("logs --all", run.name)
        raise Error(f"{run.name} {status['state']}. {status['error']}\nThe whole story: {logs}")


def _how_to_go_on(run: Run) -> str:
    return (
        f"{run.name} goes on without this command.\n"
        f"  Watch it:  {command('tail', run.name)}\n"
        f"  Stop it:   {command('stop', run.name)}"
    )
