from typing import Any

from imagenet18.cli.options import WHERE, Json, with_options
from imagenet18.errors import Error
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.runs.registry import all_runs, learn_from_the_cloud
from imagenet18.runs.run import Run
from imagenet18.runs.status import status_of
from imagenet18.text import print_json, say, warn
from imagenet18.views.status import print_runs


@with_options(WHERE)
def ls(where: Options, json: Json = False) -> None:
    """List your runs: those known here, and those in every enabled AWS region.

    \b
    Example: imagenet18 ls
    """

    def look(run: Run) -> dict[str, Any] | None:
        try:
            run.sync()
            return status_of(run)
        except Error as error:
            problems.append(Error(f"{run.name}: {error.problem}", error.fix))
            return None

    problems = learn_from_the_cloud(where)
    runs, unreadable = all_runs()
    statuses = list(filter(None, in_parallel(look, runs, width=8)))
    for problem in problems + unreadable:
        warn(f"Warning: {problem}")
    if json:
        print_json({"runs": statuses})
    elif statuses:
        print_runs(statuses)
    else:
        say("No runs yet.")
