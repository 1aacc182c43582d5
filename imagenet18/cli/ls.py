import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from imagenet18.cli.options import Json, with_options
from imagenet18.cli.selection import OlderThan, Selection, States
from imagenet18.debug import run_folder
from imagenet18.errors import Error
from imagenet18.json_output import print_json
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options, Scope
from imagenet18.runs.registry import all_runs, discover
from imagenet18.runs.run import Run
from imagenet18.runs.status import status_of
from imagenet18.text import say, warn
from imagenet18.views.status import print_runs


@with_options(Scope.FIND)
def ls(
    where: Options, state: States = None, older_than: OlderThan = None, json: Json = False
) -> None:
    """List your runs, with their best scores and the disk that they take here.

    With AWS credentials, it also finds those in every enabled region.

    \b
    Example: imagenet18 ls --state failed
    """
    selection = Selection.of(state, older_than)

    def look(run: Run) -> dict[str, Any] | None:
        run_folder.set(run.folder)
        try:
            run.sync()
            return status_of(run) | {"bytes": _disk_usage(run.folder)}
        except Exception as error:  # one odd run must not hide the rest
            problems.append(Error(f"{run.name}: {error}"))
            return None

    _, problems = discover(where, quick=True)
    runs, damaged = all_runs()
    statuses = list(filter(None, in_parallel(look, runs, width=8)))
    statuses = [
        s for s in statuses if not selection or selection.includes(s["state"], s["created"])
    ]
    for problem in [*problems, *damaged.values()]:
        warn(f"Warning: {problem}")
    if json:
        print_json({"runs": statuses})
    elif statuses:
        print_runs(statuses)
    else:
        say("No runs were found." if problems or runs else "No runs yet.")


def _disk_usage(folder: Path) -> int:
    """Returns the bytes of the folder's files. Checkpoints share hard links, which count once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a live run replaces its files
                stat = Path(parent, name).lstat()
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())
