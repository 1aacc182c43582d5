from typing import Annotated

from typer import Option

from imagenet18.cli.options import RunName
from imagenet18.errors import UsageError
from imagenet18.runs.follow import log_lines
from imagenet18.runs.registry import find_run
from imagenet18.views.text import clean, warn

Node = Annotated[int, Option(min=0, metavar="N", help="Whose log.")]
All = Annotated[bool, Option("--all", help="Every node's, with its rank before each line.")]
Lines = Annotated[int | None, Option("--lines", "-n", min=0, help="Only the last so many.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")]


def logs(
    run: RunName = None,
    node: Node = 0,
    every: All = False,
    lines: Lines = None,
    follow: Follow = False,
) -> None:
    """Print a node's log.

    \b
    Example: imagenet18 logs --node 3 -n 50
    """
    found = find_run(run)
    machines = found.record.machines
    if node >= machines:
        raise UsageError(f"{found.name} has no node {node}", f"give 0 to {machines - 1}")
    for rank, line in log_lines(found, range(machines) if every else [node], lines, follow):
        # A progress bar redraws its line after each carriage return, and the last one stands.
        text = clean(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        print(f"[{rank}] {text}" if every else text, flush=follow)
    if follow:
        cause = f": {found.record.error}" if found.record.error else ""
        warn(f"{found.name} {found.record.state}{cause}")


def tail(run: RunName = None, node: Node = 0, every: All = False, lines: Lines = 20) -> None:
    """Follow a node's log from its last lines until the run ends.

    \b
    Example: imagenet18 tail --all
    """
    logs(run, node, every, lines, follow=True)
