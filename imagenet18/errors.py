"""Errors for the user: what is wrong, where, and the fix."""

from collections.abc import Iterable


class Error(Exception):
    """The run or the operation failed."""

    exit_status = 1

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\nFix: {self.fix}" if self.fix else self.problem


class UsageError(Error):
    """The input is at fault, and nothing was started."""

    exit_status = 2


class UnreachableError(Error):
    """A node or a store did not answer. That says nothing about whether training goes on."""


class StoppedError(Error):
    """Another command stopped the run while this one was starting it."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns the fix for an unknown word: the nearest known one, or else all of them."""
    import difflib

    choices = list(known)
    if near := difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"did you mean {near[0]!r}?"
    return f"use one of: {', '.join(choices)}"
