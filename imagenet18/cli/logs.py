from typing import Annotated

from typer import Option

from imagenet18.cli.options import with_run
from imagenet18.errors import UsageError
from imagenet18.runs.follow import log_lines
from imagenet18.runs.run import Run
from imagenet18.text import clean, warn

Node = Annotated[int, Option(min=0, metavar="N", help="Whose log.")]
All = Annotated[bool, Option("--all", help="Every node's, with its rank before each line.")]
Lines = Annotated[int | None, Option("--lines", "-n", min=0, help="Only the last so many.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")]


@with_run
def logs(
    run: Run, node: Node = 0, every: All = False, lines: Lines = None, follow: Follow = False
) -> None:
    """Print a node's log.

    \b
    Example: imagenet18 logs --node 3 -n 50
    """
    _print_logs(run, node, every, lines, follow)


@with_run
def tail(run: Run, node: Node = 0, every: All = False, lines: Lines = 20) -> None:
    """Follow a node's log from its last lines until the run ends.

    \b
    Example: imagenet18 tail --all
    """
    _print_logs(run, node, every, lines, follow=True)


def _print_logs(run: Run, node: int, every: bool, lines: int | None, follow: bool) -> None:
    machines = run.record.machines
    if run.record.fetched:  # a larger, earlier fleet has left its logs here too
        machines = max(attempt.machines for attempt in run.record.attempts)
    if node >= machines:
        raise UsageError(f"{run.name} has no node {node}", f"give 0 to {machines - 1}")
    for rank, line in log_lines(run, range(machines) if every else [node], lines, follow):
        print(f"[{rank}] {clean(line)}" if every else clean(line), flush=follow)
    if follow:
        cause = f": {run.record.error}" if run.record.error else ""
        warn(f"{run.name} {run.record.state}{cause}")
