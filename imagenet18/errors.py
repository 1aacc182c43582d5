"""Errors for the user: what is wrong, where, and the fix."""

from collections.abc import Iterable

_CLOSE, _VERY_CLOSE = 0.8, 0.9  # the share of their letters that two words have in common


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


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Returns the fix for an unknown word: a known one that is close, or else `otherwise`.

    Left out, `otherwise` lists them all.
    """
    import difflib

    choices = {_stem(choice): choice for choice in known}
    stem = _stem(word)
    completions = [each for each in choices if each.startswith(f"{stem}-")]
    near = (
        [each for each in choices if sorted(each) == sorted(stem)]  # swapped letters
        or difflib.get_close_matches(stem, choices, n=1, cutoff=_VERY_CLOSE)
        or (completions if len(completions) <= 3 else [])
        or difflib.get_close_matches(stem, choices, n=1, cutoff=_CLOSE)
    )
    if near:
        return f"did you mean {' or '.join(repr(choices[each]) for each in near[:3])}?"
    return f"use one of: {', '.join(choices.values())}" if otherwise is None else otherwise


def _stem(word: str) -> str:
    return word.lstrip("-").lower().replace("_", "-")
