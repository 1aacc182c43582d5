"""Writing to a terminal, and the small formats that every view shares."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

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


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with '>' is set to the right. Rich's tables are slow to import."""
    from rich.cells import cell_len

    lines = [[heading.lstrip(">") for heading in headings]]
    lines += [["-" if cell is None else clean(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, cell, width in zip(headings, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading.startswith(">") else cell + padding)
        say("  ".join(cells).rstrip())


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"


def command(verb: str, run: str) -> str:
    return f"imagenet18 {verb} {shlex.quote(run)}"
