from typing import Any

from imagenet18.cli.options import Json, with_options
from imagenet18.debug import run_folder
from imagenet18.errors import Error
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options, Scope
from imagenet18.providers.accounts import UnusedCloudError
from imagenet18.runs.registry import all_runs, discover
from imagenet18.runs.run import Run
from imagenet18.runs.status import status_of
from imagenet18.text import print_json, say, warn
from imagenet18.views.status import print_runs


@with_options(Scope.FIND)
def ls(where: Options, json: Json = False) -> None:
    """List your runs: those known here, and those in every enabled AWS region.

    \b
    Example: imagenet18 ls
    """

    def look(run: Run) -> dict[str, Any] | None:
        run_folder.set(run.folder)
        try:
            run.sync()
            return status_of(run)
        except Exception as error:  # one odd run must not hide the rest
            problems.append(Error(f"{run.name}: {error}"))
            return None

    _, problems = discover(where, quick=True)
    runs, damaged = all_runs()
    statuses = list(filter(None, in_parallel(look, runs, width=8)))
    # Those who never use a cloud are told of it only if the list is empty.
    unused = [each for each in problems if isinstance(each, UnusedCloudError)]
    for problem in [*problems, *damaged.values()]:
        if problem not in unused or (json and not statuses):
            warn(f"Warning: {problem}")
    if json:
        print_json({"runs": statuses})
    elif statuses:
        print_runs(statuses)
    elif problems:
        say(" ".join(["No runs were found.", *(f"{each}." for each in unused)]))
    else:
        say("No runs yet.")
