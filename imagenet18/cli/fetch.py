from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_run
from imagenet18.json_output import print_json
from imagenet18.runs import fetch as fetching
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import say, warn

Everything = Annotated[
    bool, Option("--all", help="Bring all of a script's working folder, however large.")
]


@with_run
def fetch(run: Run, everything: Everything = False, json: Json = False) -> None:
    """Bring a run's checkpoints and logs to this computer, and print their folder.

    \b
    Example: imagenet18 fetch imagenet-16
    """
    if not observe(run).final:
        warn(f"{run.name} is still live, so this is what it has so far.")
    fetching.fetch(run, again=True, everything=everything)
    if json:
        print_json({"run": run.name, "state": run.record.state, "dir": str(run.folder)})
    else:
        say(str(run.folder))
