"""Readers that give a document's text its type. Each raises ValueError saying what it expects."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from imagenet18.errors import UsageError, suggest
from imagenet18.recipe.document import Table, Value

T = TypeVar("T")
Reader = Callable[[Value], T]


def read_table(table: Table, readers: Mapping[str, Reader[Any]], place: str) -> dict[str, Any]:
    """Reads every value of a table. A key with no value counts as left out."""
    if table.repeated:
        raise UsageError(f"{place}: {table.repeated[0]!r} is given twice", "keep one of them")
    if unknown := [key for key in table if key not in readers]:
        raise UsageError(f"{place}: unknown key {unknown[0]!r}", _fix_for_key(unknown[0], readers))
    return {
        key: read_value(value, readers[key], f"{place}: {key}")
        for key, value in table.items()
        if value is not None
    }


def read_value(value: Value, reader: Reader[T], place: str) -> T:
    try:
        return reader(value)
    except ValueError as expected:
        raise UsageError(f"{place} cannot be {repr(value)[:80]}", f"give {expected}") from None


def number(low: float, high: float, *, above: bool = False) -> Reader[float]:
    """Reads a number from `low` to `high`; with `above`, `low` itself is refused."""

    def read(value: Value) -> float:
        parsed = _float(value)
        if not low <= parsed <= high or (above and parsed == low):
            span = f"above {low:g}, up to {high:g}" if above else f"from {low:g} to {high:g}"
            raise ValueError(f"a number {span}")
        return parsed

    return read


def integer(low: int, high: int) -> Reader[int]:
    def read(value: Value) -> int:
        parsed = _float(value)
        if not (low <= parsed <= high and parsed.is_integer()):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(parsed)

    return read


def boolean(value: Value) -> bool:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in ("true", "yes", "y", "on", "1"):
        return True
    if word in ("false", "no", "n", "off", "0"):
        return False
    raise ValueError("true or false")


def text(value: Value) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("text")
    return value


def one_of(*choices: str) -> Reader[str]:
    def read(value: Value) -> str:
        word = value.strip().lower() if isinstance(value, str) else ""
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return read


def per_channel(reader: Reader[float]) -> Reader[tuple[float, ...]]:
    """Reads red's, green's and blue's values, as a list or as R,G,B."""

    def read(value: Value) -> tuple[float, ...]:
        parts: Any = value.split(",") if isinstance(value, str) else value
        try:
            red, green, blue = map(reader, parts if isinstance(parts, list) else [])
        except ValueError:
            raise ValueError("three numbers for pixels from 0 to 1, as 0.5,0.5,0.5") from None
        return red, green, blue

    return read


def one_or_pair(reader: Reader[T]) -> Reader[T | tuple[T, T]]:
    def read(value: Value) -> T | tuple[T, T]:
        if isinstance(value, str) and (pair := re.fullmatch(r"\((.+),(.+)\)", value.strip())):
            value = [pair[1], pair[2]]
        try:
            if isinstance(value, list) and len(value) == 2:
                return reader(value[0]), reader(value[1])
            return reader(value)
        except ValueError as expected:
            raise ValueError(f"{expected}, or two of them as [first, last]") from None

    return read


def _float(value: Value) -> float:
    """Returns NaN, which fails every range check, for whatever is not a number."""
    try:
        return float(value) if isinstance(value, str) else math.nan
    except ValueError:
        return math.nan


def _fix_for_key(key: str, known: Mapping[str, object]) -> str:
    # Inside {braces}, YAML splits at every comma, so these mistakes surface as odd keys.
    if re.fullmatch(r"[\d.e_]+\)", key):
        return "write a pair in square brackets, as [0, 6]"
    if re.fullmatch(r"\d+", key):
        return "write numbers with a decimal point and no commas"
    if ":" in key:
        return "put a space after the colon"
    return suggest(key, known)
