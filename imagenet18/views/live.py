"""Shows a run as it happens: a board in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise

from rich.live import Live

from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State
from imagenet18.remote import ssh
from imagenet18.runs.follow import Update
from imagenet18.text import clean, console
from imagenet18.views.board import Board

_PLAIN_STEP_SECONDS = 30


class Screen:
    def __init__(self, record: Callable[[], RunRecord], warned: Iterable[str] = ()) -> None:
        """`record` gives the run's record as it is at that moment.

        `warned` are the plan's warnings, which the trainer may repeat.
        """
        self._warned = {f"Warning: {warning}" for warning in warned}
        self._record = record
        self._out = console(stderr=True)
        self._board = Board(record())
        self._shown: set[int] = set()
        self._last_line = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator[None]:
        live = Live(console=self._out, get_renderable=self._draw, transient=True)
        with live if self._out.is_terminal else nullcontext():
            yield

    def log(self, text: str) -> None:
        with suppress(OSError, SystemExit):  # a closed terminal must not stop a rollback
            self._out.print(clean(text), soft_wrap=True)
        self._last_line = time.monotonic()

    def watch(self, updates: Iterable[Update]) -> None:
        self._board = board = Board(self._record())
        count, attempt = 0, self._record().attempt
        for seen, events, output in updates:
            if attempt != (record := self._record()).attempt:
                for ended, new in pairwise(record.attempts[attempt - 1 :]):
                    if new.restart:  # the controller announces its own
                        limit = record.options["max_restarts"]
                        self.log(f"{ended.error}\nRestart {new.restart} of {limit}")
                count, attempt = 0, record.attempt
            board.state, board.node_states = seen.state, seen.node_states
            if seen.state == State.QUEUED:
                self._log_once(attempt, f"Queued: {seen.error}")
            for event in events:
                board.add(event)
                self._log_once(event["time"], board.line(event))
            for number, text in enumerate(output, count):
                self._log_once(number, text)
            count += len(output)
            overdue = time.monotonic() - self._last_line > _PLAIN_STEP_SECONDS
            if overdue and events and not self._out.is_terminal and (line := board.step_line()):
                self.log(line)

    def _log_once(self, position: float, line: str | None) -> None:
        """Prints a line unless it was printed before: a restart reads its files from the start."""
        if line and line not in self._warned and (key := hash((position, line))) not in self._shown:
            self._shown.add(key)
            self.log(line)

    def _draw(self) -> Board | str:
        with ssh.screen:  # waits while ssh asks something, or the board would erase it
            board = self._board
        board.record = record = self._record()
        if record.state != State.RUNNING:  # there are no agents to ask yet, or any more
            board.state = record.state
            board.node_states = record.node_states
        return board if record.attempts else ""
