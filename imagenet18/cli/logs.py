from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_run
from imagenet18.errors import UsageError
from imagenet18.json_output import print_json_stream
from imagenet18.runs.follow import log_lines
from imagenet18.runs.run import Run
from imagenet18.text import clean, warn

Node = Annotated[int, Option(min=0, metavar="N", help="The rank of the node whose log to print.")]
All = Annotated[
    bool, Option("--all", help="Print every node's log, with its rank before each line.")
]
Lines = Annotated[
    int | None, Option("--lines", "-n", min=0, help="Print only this many of the last lines.")
]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")]


@with_run
def logs(
    run: Run,
    node: Node = 0,
    every: All = False,
    lines: Lines = None,
    follow: Follow = False,
    json: Json = False,
) -> None:
    """Print a node's log.

    \b
    Example: imagenet18 logs --node 3 -n 50
    """
    _print_logs(run, node, every, lines, follow, json)


@with_run
def tail(
    run: Run, node: Node = 0, every: All = False, lines: Lines = 20, json: Json = False
) -> None:
    """Follow a node's log from its last lines until the run ends.

    \b
    Example: imagenet18 tail --all
    """
    _print_logs(run, node, every, lines, True, json)


def _print_logs(
    run: Run, node: int, every: bool, lines: int | None, follow: bool, json: bool
) -> None:
    machines = run.record.machines
    if run.record.fetched:  # a larger, earlier fleet has left its logs here too
        machines = max(attempt.machines for attempt in run.record.attempts)
    if node >= machines:
        raise UsageError(f"{run.name} has no node {node}", f"give 0 to {machines - 1}")
    found = log_lines(run, range(machines) if every else [node], lines, follow)
    if json:
        items = ({"node": rank, "text": line} for rank, line in found)
        print_json_stream("lines", items, lambda: {"run": run.name, "state": run.record.state})
        return
    for rank, line in found:
        print(f"[{rank}] {clean(line)}" if every else clean(line), flush=follow)
    if follow:
        cause = f": {run.record.error}" if run.record.error else ""
        warn(f"{run.name} {run.record.state}{cause}")
