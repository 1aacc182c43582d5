"""Calls a tool of `training/` as a process, on a node or here. This package never imports it."""

import json
import subprocess
import sys
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import Error, UsageError
from imagenet18.remote.node import Node, Result


def call_tool(
    node: Node, python: list[str], folder: str, tool: str, timeout: float, /, **arguments: Any
) -> dict[str, Any]:
    argv = [*python, "-m", "training.tools", tool]
    stdin = json.dumps(arguments).encode()
    return _answer(tool, node.run(argv, cwd=folder, stdin=stdin, timeout=timeout))


def call_local_tool(tool: str, **arguments: Any) -> dict[str, Any]:
    """Its progress goes straight to the terminal. Paths among the arguments must be absolute."""
    argv = [sys.executable, "-m", "training.tools", tool]
    stdin = json.dumps(arguments).encode()
    done = subprocess.run(argv, cwd=bundle.ROOT, input=stdin, stdout=subprocess.PIPE)
    return _answer(tool, Result(done.returncode, done.stdout, b""))


def _answer(tool: str, result: Result) -> dict[str, Any]:
    try:
        answer: dict[str, Any] = json.loads(result.stdout.strip().rpartition(b"\n")[2])
    except ValueError:
        raise Error(f"`{tool}` ended without an answer: {result.complaint}") from None
    if result.status == 0:
        return answer
    kind = UsageError if result.status == UsageError.exit_status else Error
    error = kind(answer["problem"], answer["fix"])
    error.add_note(answer.get("traceback", ""))  # seen with --debug
    raise error
