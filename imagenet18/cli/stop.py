from imagenet18.cli.options import WHERE, Json, RunName, with_options
from imagenet18.cli.terminal import bring_home
from imagenet18.plan.options import Options
from imagenet18.runs import stop as stopping
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.text import print_json, warn
from imagenet18.views.status import print_status


@with_options(WHERE)
def stop(where: Options, run: RunName = None, json: Json = False) -> None:
    """Checkpoint a run, end it and give its machines back.

    \b
    Example: imagenet18 stop imagenet-16
    """
    found = find_run(run, where)
    ended = observe(found).final and not found.is_being_restarted()
    warn(f"{found.name} had already ended." if ended else f"Stopping {found.name}")
    stopping.stop(found)
    bring_home(found)
    status = status_of(found)
    if json:
        print_json(status)
    else:
        print_status(status)
