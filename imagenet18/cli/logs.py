from typing import Annotated

from typer import Option

from imagenet18.cli.options import WHERE, RunName, with_options
from imagenet18.errors import UsageError
from imagenet18.plan.options import Options
from imagenet18.runs.follow import log_lines
from imagenet18.runs.registry import find_run
from imagenet18.runs.run import Run
from imagenet18.text import clean, warn

Node = Annotated[int, Option(min=0, metavar="N", help="Whose log.")]
All = Annotated[bool, Option("--all", help="Every node's, with its rank before each line.")]
Lines = Annotated[int | None, Option("--lines", "-n", min=0, help="Only the last so many.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")]


@with_options(WHERE)
def logs(
    where: Options,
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
    _print_logs(find_run(run, where), node, every, lines, follow)


@with_options(WHERE)
def tail(
    where: Options, run: RunName = None, node: Node = 0, every: All = False, lines: Lines = 20
) -> None:
    """Follow a node's log from its last lines until the run ends.

    \b
    Example: imagenet18 tail --all
    """
    _print_logs(find_run(run, where), node, every, lines, follow=True)


def _print_logs(found: Run, node: int, every: bool, lines: int | None, follow: bool) -> None:
    machines = found.record.machines
    if found.record.fetched:  # a larger, earlier fleet has left its logs here too
        machines = max(attempt.machines for attempt in found.record.attempts)
    if node >= machines:
        raise UsageError(f"{found.name} has no node {node}", f"give 0 to {machines - 1}")
    for rank, line in log_lines(found, range(machines) if every else [node], lines, follow):
        # A progress bar redraws its line after each carriage return, and the last one stands.
        text = clean(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        print(f"[{rank}] {text}" if every else text, flush=follow)
    if follow:
        cause = f": {found.record.error}" if found.record.error else ""
        warn(f"{found.name} {found.record.state}{cause}")
