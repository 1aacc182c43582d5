"""Writes to the terminal, and formats times, sizes and counts."""

import json
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def clean(text: object) -> str:
    """Removes control codes, which could move the cursor or set the clipboard."""
    return _CONTROL.sub("\ufffd", _COLOUR_CODE.sub("", str(text)))


def say(text: str = "") -> None:
    """Prints a line unwrapped, so that a command or a path can be pasted."""
    print(clean(text), flush=True)


def warn(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop a teardown
        print(clean(text), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200  # a pipe needs no wrapping
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns; a '>' before a heading aligns right. Rich's are slow to import."""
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


def local_time(timestamp: float) -> str:
    return time.strftime("%H:%M on %b %d", time.localtime(timestamp))


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"


def amount(count: float) -> str:
    unit, scale = next((u for u in (("GB", 1e9), ("MB", 1e6)) if count >= u[1]), ("kB", 1e3))
    return f"{count / scale:,.1f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def shell_command(env: dict[str, str], argv: list[str]) -> str:
    return " ".join([*(f"{name}={shlex.quote(v)}" for name, v in env.items()), shlex.join(argv)])


def command(verb: str, run: str) -> str:
    return f"imagenet18 {verb} {shlex.quote(run)}"
