"""Writing to a terminal, and the small formats that every view shares."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def clean(text: object) -> str:
    """Text that cannot move the cursor, retitle the window or set the clipboard."""
    return _CONTROL.sub("\ufffd", _COLOUR_CODE.sub("", str(text)))


def say(text: str = "") -> None:
    """Never wrapped, so that a command or a path can be pasted."""
    print(clean(text), flush=True)


def warn(text: str) -> None:
    print(clean(text), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200  # a pipe has no edge to fold at
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A heading that starts with '>' is set to the right."""
    from rich.table import Column, Table

    columns = [
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headings
    ]
    built = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        built.add_row(*("-" if cell is None else clean(cell) for cell in row))
    return built


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    out = console()
    with out.capture() as captured:
        out.print(table(headings, rows))
    print(re.sub(r" +\n", "\n", captured.get()), end="", flush=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"


def command(verb: str, run: str) -> str:
    return f"imagenet18 {verb} {shlex.quote(run)}"
