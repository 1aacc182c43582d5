from imagenet18.cli.options import Json
from imagenet18.remote.node import in_parallel
from imagenet18.runs.registry import all_runs
from imagenet18.runs.status import status_of
from imagenet18.views.status import print_runs
from imagenet18.views.text import print_json, say, warn


def ls(json: Json = False) -> None:
    """List the runs, oldest first.

    \b
    Example: imagenet18 ls
    """
    runs, problems = all_runs()
    for problem in problems:
        warn(f"Warning: {problem}")
    statuses = in_parallel(status_of, runs)
    if json:
        print_json({"runs": statuses})
    elif statuses:
        print_runs(statuses)
    else:
        say("No runs yet.")
