"""Progress on standard error: a bar in a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import Progress

from imagenet18.text import console, duration

_LINE_SECONDS = 10


@contextmanager
def progress(verb: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Yields the function to call with each further amount."""
    out = console(stderr=True)
    out.soft_wrap = True
    began = time.monotonic()
    before = done
    printed = began

    def advance(amount: float) -> None:
        nonlocal done, printed
        done += amount
        bar.update(task, completed=done)
        if not out.is_terminal and (now := time.monotonic()) - printed > _LINE_SECONDS:
            printed = now
            left = (now - began) * max(0, total - done) / max(done - before, 1)
            out.print(f"{verb}: {done / total:.0%}, about {duration(left)} left")

    # Lines for the same terminal go above the bar. Those for a pipe must stay in it.
    options: dict[str, Any] = {
        "disable": not out.is_terminal,
        "redirect_stdout": sys.stdout.isatty(),
    }
    with Progress(console=out, transient=True, **options) as bar:
        task = bar.add_task(verb, total=total, completed=int(done))
        yield advance
