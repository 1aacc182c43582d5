"""Calls a tool of `training/` as a process, on a node or here. This package never imports it."""

import json
import sys
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import Error, UsageError
from imagenet18.remote.local import LocalNode
from imagenet18.remote.node import Node

_DAY = 86_400


def call_tool(
    node: Node, python: str, folder: str, tool: str, arguments: dict[str, Any], timeout: float
) -> dict[str, Any]:
    argv = [python, "-m", "training.tools", tool]
    result = node.run(argv, cwd=folder, stdin=json.dumps(arguments).encode(), timeout=timeout)
    try:
        answer: dict[str, Any] = json.loads(result.stdout.strip().rpartition(b"\n")[2])
    except ValueError:
        raise Error(f"{python} could not run `{tool}`: {result.complaint}") from None
    if result.status == 0:
        return answer
    error = (UsageError if result.status == 2 else Error)(answer["problem"], answer["fix"])
    error.add_note(answer.get("traceback", ""))  # seen with --debug
    raise error


def call_local_tool(tool: str, **arguments: Any) -> dict[str, Any]:
    """Paths among the arguments must be absolute."""
    return call_tool(LocalNode(), sys.executable, str(bundle.ROOT), tool, arguments, _DAY)
