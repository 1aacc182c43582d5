"""Runs a launch's set-up and node checks for `doctor`, in a folder that is removed afterwards."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import CACHE_LINK
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.transitions import RunEvent
from imagenet18.parallel import in_parallel
from imagenet18.remote.connection import Connection

# Makes a folder on the workdir's disk, which sees the packages that earlier launches installed.
_MAKE = f"""
set -e
parent=$0
until [ -d "$parent" ]; do parent=$(dirname "$parent"); done
scratch=$(mktemp -d "$parent/.imagenet18-doctor-XXXXXX")
mkdir "$scratch/node"
ln -s "$scratch" "$scratch/node/{CACHE_LINK}"
for kept in "$0"/packages-* "$0"/pip; do [ ! -d "$kept" ] || cp -Rs "$kept" "$scratch"; done
printf '\\n%s' "$scratch"
"""


class TrialRun:
    """A run that is recorded nowhere."""

    def __init__(self, nodes: list[Node]) -> None:
        self.folder = Path(os.devnull)
        self.record = replace(RunRecord.blank("doctor", "", time.time(), ""), nodes=nodes)

    def apply(self, event: RunEvent, required: bool = False) -> None: ...

    def is_superseded(self) -> bool:
        return False


@contextmanager
def trial_run(nodes: list[Node], connect: Callable[[Node], Connection]) -> Iterator[TrialRun]:
    """Yields a run whose nodes are these, each in a new folder in place of its own."""
    made: list[Node] = []

    def make(node: Node) -> None:
        if (result := connect(node).run(["sh", "-c", _MAKE, node.workdir], timeout=300)).status:
            problem = f"cannot write in {node.workdir} on {node.host}: {result.message}"
            raise UsageError(problem, "make room, or choose another folder")
        scratch = os.fsdecode(result.stdout.rpartition(b"\n")[2])
        results = node.results.replace(node.folder, f"{scratch}/node", 1)
        made.append(replace(node, workdir=scratch, folder=f"{scratch}/node", results=results))

    def remove(node: Node) -> None:
        with ignoring(Error):
            connect(node).run(["rm", "-rf", "--", node.workdir], timeout=300)

    try:
        in_parallel(make, nodes)
        yield TrialRun(sorted(made, key=lambda node: node.rank))
    finally:
        in_parallel(remove, made)
