"""Writes to the terminal, and formats times, sizes and counts."""

import re
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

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


def say_wrapped(text: str, label: str = "") -> None:
    """Prints prose with a hanging indent, broken at spaces if it goes to a terminal."""
    import shutil
    import textwrap

    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = label, " " * len(label)
    for line in text.split("\n"):
        say(wrapper.fill(line))
        wrapper.initial_indent = wrapper.subsequent_indent


def warn(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop a teardown
        print(clean(text), file=sys.stderr, flush=True)


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200  # a pipe needs no wrapping
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], skip_empty: bool = False
) -> None:
    """Prints aligned columns, since Rich's are slow to import.

    A '>' before a heading aligns right. `skip_empty` leaves out the columns that have only dashes.
    """
    from rich.cells import cell_len

    lines = [[heading.lstrip(">") for heading in headings]]
    lines += [["-" if cell is None else clean(cell) for cell in row] for row in rows]
    if skip_empty:
        kept = [n for n in range(len(headings)) if any(line[n] != "-" for line in lines[1:])]
        headings, lines = [headings[n] for n in kept], [[line[n] for n in kept] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, cell, width in zip(headings, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading.startswith(">") else cell + padding)
        say("  ".join(cells).rstrip())


def duration(seconds: float) -> str:
    """Formats a time with its units: to the second under ten minutes, and then to the minute."""
    if round(seconds) < 600:
        parts = zip(divmod(round(seconds), 60), ("min", "s"), strict=True)
    else:
        parts = zip(divmod(round(seconds / 60), 60), ("h", "min"), strict=True)
    return " ".join(f"{count:,} {unit}" for count, unit in parts if count) or "0 s"


def local_time(timestamp: float) -> str:
    return time.strftime("%H:%M on %b %d", time.localtime(timestamp))


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"


def metrics(on_imagenet: bool) -> tuple[str, str]:
    """Returns the two scores' keys, the telling one first. With few classes, top-5 is near 100%."""
    return ("top5", "top1") if on_imagenet else ("top1", "top5")


def metric_name(key: str) -> str:
    return key.replace("top", "top-")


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


def say_command(parts: Iterable[str], width: int) -> None:
    """Prints a command's quoted parts, with continuation lines so that it can be pasted."""
    line = " "
    for part in parts:
        if line.strip() and len(f"{line} {part} \\") > width:
            say(f"{line} \\")
            line = "   "
        line += f" {part}"
    say(line)


def command(verb: str, run: str) -> str:
    return f"imagenet18 {verb} {shlex.quote(run)}"
