"""`status`, `ls`, `logs`, `tail`, `fetch` and `ssh`: the commands that look at runs."""

import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from imagenet18.cli.options import (
    Json,
    OlderThan,
    RunName,
    Selection,
    States,
    split_at_dashes,
    with_options,
    with_run,
)
from imagenet18.cli.terminal import show_status
from imagenet18.debug import run_folder
from imagenet18.declarations import Scope
from imagenet18.errors import Error, UsageError
from imagenet18.json_output import print_json, print_json_stream
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.runs import fetch as fetching
from imagenet18.runs.observe import follow_run, log_lines, observe
from imagenet18.runs.registry import all_runs, discover, find_run
from imagenet18.runs.run import Run
from imagenet18.runs.status import status_of
from imagenet18.text import clean, say, warn
from imagenet18.views.status import print_runs

Node = Annotated[int, Option(min=0, metavar="N", help="The rank of the node whose log to print.")]
All = Annotated[
    bool, Option("--all", help="Print every node's log, with its rank before each line.")
]
Lines = Annotated[
    int | None, Option("--lines", "-n", min=0, help="Print only this many of the last lines.")
]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")]

Everything = Annotated[
    bool, Option("--all", help="Bring all of a script's working folder, however large.")
]


@with_run
def status(
    run: Run,
    watch: Annotated[bool, Option("--watch", "-w", help="Show it live until it ends.")] = False,
    json: Json = False,
) -> None:
    """Say how a run is doing, and what it has cost.

    \b
    Example: imagenet18 status imagenet-16 --watch
    """
    if watch:
        from imagenet18.views.live import Screen

        screen = Screen(lambda: run.record)
        with screen.showing():
            screen.watch(follow_run(run, through_restarts=True))
    show_status(run, json)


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


@with_options(Scope.FIND)
def ssh(
    where: Options,
    run: RunName = None,
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="What to run. Left out, a shell.")
    ] = None,
    node: Annotated[int, Option(min=0, metavar="N", help="The rank of the node.")] = 0,
) -> None:
    """Open a shell in a node's folder, or run a command there.

    One word after -- is read by the node's shell. Several arrive exactly as they are.

    \b
    Example: imagenet18 ssh --node 3 -- nvidia-smi
    """
    run, words = split_at_dashes(run, command)
    found = find_run(run, where)
    if not found.record.nodes:
        raise UsageError(f"{found.name} has no nodes; it is {found.record.state}")
    if node >= len(found.record.nodes):
        raise UsageError(f"{found.name} has no node {node}; it has {len(found.record.nodes)}")
    action = words[0] if len(words) == 1 else shlex.join(words) or 'exec "${SHELL:-sh}" -l'
    argv = found.provider.shell_command(found, found.record.nodes[node], action, tty=not words)
    if not shutil.which(argv[0]):
        raise UsageError(f"there is no {argv[0]} on this computer", "install it")
    os.execvp(argv[0], argv)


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
