"""Chooses runs by their state and their age, for `ls` and `down`."""

import time
from typing import Annotated, NamedTuple, Self

from typer import Option

from imagenet18.errors import UsageError, suggest
from imagenet18.formats.states import FINAL, State
from imagenet18.plan.options import seconds_in

_STATES = {state.value: {state} for state in State} | {
    "live": set(State) - set(FINAL),
    "ended": set(FINAL),
}

States = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="STATE",
        help=f"Only runs in this state: {', '.join(_STATES)}. May be repeated.",
        show_default="any",
        autocompletion=lambda: list(_STATES),
    ),
]
OlderThan = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Only runs that were launched longer ago than this, such as 12h or 7d.",
        show_default="any age",
    ),
]


class Selection(NamedTuple):
    states: set[State]
    launched_before: float

    @classmethod
    def of(cls, states: list[str] | None, older_than: str | None) -> Self | None:
        """Returns None if neither option is given."""
        if not states and older_than is None:
            return None
        names = [name.strip().lower() for text in states or _STATES for name in text.split(",")]
        if unknown := [name for name in names if name not in _STATES]:
            raise UsageError(f"--state cannot be {unknown[0]!r}", suggest(unknown[0], _STATES))
        try:
            age = 0 if older_than is None else seconds_in(older_than)
        except ValueError as error:
            raise UsageError(f"--older-than cannot be {older_than!r}", str(error)) from None
        chosen = {state for name in names for state in _STATES[name]}
        return cls(chosen, time.time() - age if age else float("inf"))

    def includes(self, state: State, created: float) -> bool:
        return state in self.states and created < self.launched_before
