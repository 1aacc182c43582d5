import os
import shlex
import shutil
from typing import Annotated

from typer import Argument, Option

from imagenet18.cli.options import RunName, split_at_dashes, with_options
from imagenet18.errors import UsageError
from imagenet18.plan.options import Options, Scope
from imagenet18.providers.base import HasShell
from imagenet18.runs.registry import find_run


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
    if not isinstance(found.provider, HasShell):
        raise UsageError(f"{found.record.provider} opens no shell on its nodes")
    action = words[0] if len(words) == 1 else shlex.join(words) or 'exec "${SHELL:-sh}" -l'
    argv = found.provider.shell_command(found, found.record.nodes[node], action, tty=not words)
    if not shutil.which(argv[0]):
        raise UsageError(f"there is no {argv[0]} on this computer", "install it")
    os.execvp(argv[0], argv)
