from imagenet18.cli.options import Json, RunName
from imagenet18.runs.registry import find_run
from imagenet18.runs.status import status_of
from imagenet18.views.status import print_status
from imagenet18.views.text import print_json


def status(run: RunName = None, json: Json = False) -> None:
    """Say how a run is doing.

    \b
    Example: imagenet18 status imagenet-16 --json
    """
    found = status_of(find_run(run))
    print_json(found) if json else print_status(found)
