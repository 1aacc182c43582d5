"""Shows a run as it happens: a board in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.live import Live

from imagenet18.formats.events import Event
from imagenet18.formats.record import Record
from imagenet18.text import clean, console
from imagenet18.views.board import Board

_PLAIN_STEP_SECONDS = 30


class Screen:
    def __init__(self, record: Callable[[], Record]) -> None:
        """`record` gives the run's record as it is at that moment."""
        self._record = record
        self._out = console(stderr=True)
        self._board = Board(record())
        self._shown: set[tuple[str, float, str]] = set()
        self._last_line = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator[None]:
        live = Live(console=self._out, get_renderable=self._draw, transient=True)
        with live if self._out.is_terminal else nullcontext():
            yield

    def tell(self, text: str) -> None:
        self._out.print(clean(text), soft_wrap=True)
        self._last_line = time.monotonic()

    def watch(self, updates: Iterable[tuple[str, list[str], list[Event]]]) -> None:
        """Each update is the run's state, its nodes' states, and the events since the last."""
        self._board = board = Board(self._record())
        for state, node_states, events in updates:
            board.state, board.node_states = state, node_states
            for event in events:
                board.add(event)
                self._tell_once(event, board.line(event))
            overdue = time.monotonic() - self._last_line > _PLAIN_STEP_SECONDS
            if overdue and events and not self._out.is_terminal and (line := board.step_line()):
                self.tell(line)

    def _tell_once(self, event: Event, line: str | None) -> None:
        """After a restart the events are read again from their beginning."""
        if line and (key := (event["kind"], event["time"], line)) not in self._shown:
            self._shown.add(key)
            self.tell(line)

    def _draw(self) -> Board | str:
        board = self._board
        board.record = record = self._record()
        if record.state != "running":  # there are no agents to ask yet, or any more
            board.state = record.state
            board.node_states = record.node_states
        return board if record.attempts else ""
