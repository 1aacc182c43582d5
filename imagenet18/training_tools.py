"""Calls a tool of `training/` as a process, since this package never imports it."""

import json
import os
import subprocess
import sys
from collections.abc import Generator, Mapping
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import Error, UsageError
from imagenet18.remote.connection import Result


def tool_argv(tool: str, **arguments: Any) -> list[str]:
    """Returns the arguments for a Python whose working folder holds `training/`."""
    return ["-m", "training.tools", tool, json.dumps(arguments)]


def call_tool(
    tool: str, code: str | None = None, env: Mapping[str, str] | None = None, **arguments: Any
) -> dict[str, Any]:
    """Runs a tool here, with its progress on the terminal. Paths must be absolute.

    `code` is a folder of the user's that it may import from, and `env` the variables for that.
    """
    done = subprocess.run(**_process(tool, code, env), input=json.dumps(arguments).encode())
    return read_answer(Result(done.returncode, done.stdout, b""))


def stream_tool(
    tool: str, code: str | None, env: Mapping[str, str], **arguments: Any
) -> Generator[Any, None, None]:
    """As `call_tool`, for a tool that yields. Each item is passed on as it comes."""
    with subprocess.Popen(**_process(tool, code, env), stdin=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                process.stdin.write(json.dumps(arguments).encode())
            while (line := process.stdout.readline()).startswith(b"["):
                yield from json.loads(line)
            read_answer(Result(process.wait(), line, b""))
        finally:
            process.kill()


def _process(tool: str, code: str | None, env: Mapping[str, str] | None) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [code, os.environ.get("PYTHONPATH")]))
    theirs = {**(env or {}), "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return {
        "args": [sys.executable, "-m", "training.tools", tool],
        "cwd": bundle.ROOT,
        "env": {**os.environ, **(theirs if code else {})},
        "stdout": subprocess.PIPE,
    }


def read_answer(result: Result) -> dict[str, Any]:
    """Returns a tool's answer, or raises its error."""
    try:
        answer: dict[str, Any] = json.loads(result.stdout.strip().rpartition(b"\n")[2])
    except ValueError:
        raise Error(f"a tool of the trainer ended without an answer: {result.message}") from None
    if result.status == 0:
        return answer
    kind = UsageError if result.status == UsageError.exit_status else Error
    error = kind(answer["problem"], answer["fix"])
    error.add_note(answer.get("traceback", ""))  # seen with --debug
    raise error
