from imagenet18.cli.options import RunName
from imagenet18.runs import stop as stopping
from imagenet18.runs.fetch import fetch
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.views.status import print_status
from imagenet18.views.text import warn


def stop(run: RunName = None) -> None:
    """Checkpoint a run and end it. Returns when it has ended.

    \b
    Example: imagenet18 stop imagenet-16
    """
    found = find_run(run)
    if observe(found).final:
        warn(f"{found.name} had already ended.")
    else:
        warn(f"Stopping {found.name}")
        stopping.stop(found)
        fetch(found)
    print_status(status_of(found))
