"""Writes the one JSON document of a command that was given --json, even if it fails."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from imagenet18.errors import Error


@dataclass
class _State:
    wanted: bool = False
    written: bool = False


state = _State()


def print_json(document: Any) -> None:
    state.written = True
    print(json.dumps(document, indent=2))


def print_json_stream(key: str, items: Iterable[Any], rest: Callable[[], dict[str, Any]]) -> None:
    """Prints `items` as they come, so that none is kept. `rest` gives the other keys afterwards."""
    state.written, separator, failure = True, "\n", dict[str, Any]()
    print(f"{{{json.dumps(key)}: [", end="")
    try:
        for item in items:
            print(f"{separator}  {json.dumps(item)}", end="", flush=True)
            separator = ",\n"
    except BaseException as error:
        failure = error_keys(error)
        raise
    finally:
        others = (f", {json.dumps(k)}: {json.dumps(v)}" for k, v in (rest() | failure).items())
        print(f"\n]{''.join(others)}}}")


def error_keys(error: BaseException) -> dict[str, Any]:
    """Returns `error` and `fix`. An error may quote others, each with a fix of its own."""
    if isinstance(error, KeyboardInterrupt):
        return {"error": "the command was interrupted", "fix": None}
    problem, fix = (error.problem, error.fix) if isinstance(error, Error) else (str(error), "")
    return {"error": problem, "fix": fix or quoted_fixes(problem)}


def quoted_fixes(text: str) -> str | None:
    return "; ".join(dict.fromkeys(re.findall(r"(?m)^ *Fix: (.*)", text))) or None


def report_failure(error: BaseException) -> None:
    """Prints the error as the document, unless the command has already printed its own."""
    if state.wanted and not state.written:
        with suppress(OSError):  # the reader may have gone
            print_json(error_keys(error))
