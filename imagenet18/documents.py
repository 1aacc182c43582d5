"""Parses YAML, JSON or a Python literal, as people save them, into lists, dicts and text.

Every scalar stays text, and a Reader gives it a type once its key is known, or raises ValueError
saying what it expects. That is why `1e-4`, `"128"` and `010` mean what they look like. Nothing is
ever evaluated.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import yaml

from imagenet18.errors import UsageError, suggest

Value: TypeAlias = "str | list[Value] | Table | None"

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # counted with aliases expanded
MAX_DEPTH = 20

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_ODD_SPACES = dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), " ") | dict.fromkeys(
    map(ord, "\ufeff\u200b\x1a"), ""
)

T = TypeVar("T")
Reader = Callable[[Value], T]


class Table(dict[str, Value]):
    """A mapping whose keys are folded to `lower_snake_case`, with its line number."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.repeated: list[str] = []

    def add(self, key: str, value: Value) -> None:
        key = key.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
        if key in self:
            self.repeated.append(key)
        self[key] = value


def read_text(path: Path) -> str:
    """Reads a small text file, in whichever encoding and line endings an editor gave it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MB", "check that it is the right file")
    text = decode_text(raw)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file", "save it as plain text, in UTF-8")
    return text


def decode_text(raw: bytes) -> str:
    """Decodes by the byte-order mark if there is one, else as UTF-8, else as Windows-1252."""
    try:
        text = raw.decode()
    except UnicodeDecodeError:  # never of a file that the launcher wrote, so nodes need no bs4
        from bs4 import UnicodeDammit

        text = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    return re.sub(r"\r+\n?", "\n", text).translate(_ODD_SPACES)


def parse(text: str, origin: str) -> Value:
    if literal := _python_literal(text):
        return _from_python(literal, origin, depth=0)
    # YAML forbids tabs as indentation, but editors insert them.
    spaced = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    try:
        _check_size(spaced, origin)
        documents = [_from_yaml(node, origin, 0) for node in yaml.compose_all(spaced, _LOADER)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "check the brackets and indentation up to there"
        if (tab := re.search(r"(?m)^ *\t", text)) and re.search(r"(?m)^ +\S", text):
            line = text.count("\n", 0, tab.end()) + 1
            fix = f"line {line} is indented with a tab and others with spaces; use spaces only"
        raise UsageError(f"{place}: not valid YAML: {problem}", fix) from error
    found = [document for document in documents if document is not None]
    if len(found) > 1:
        raise UsageError(f"{origin} holds several YAML documents", "keep one of them")
    return found[0] if found else None


def _too_deep(origin: str) -> UsageError:
    return UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels")


def _python_literal(text: str) -> ast.expr | None:
    """Parses a Python literal or JSON, which their quoted keys tell from YAML."""
    if not re.match(r"(?:\s|#.*\n)*+[\[({]", text):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    keys = [key for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys]
    return tree if keys and all(isinstance(key, ast.Constant) for key in keys) else None


def _from_python(node: ast.expr, origin: str, depth: int) -> Value:
    if depth > MAX_DEPTH:
        raise _too_deep(origin)
    match node:
        case ast.Constant(int() as big) | ast.UnaryOp(_, ast.Constant(int() as big)) if big > 1e300:
            raise UsageError(f"{origin}, line {node.lineno}: a number is far too large")
        case ast.Constant(None) | ast.Name("null"):
            return None
        case ast.Constant(str() | int() | float() as value):
            return str(value)
        case ast.Name("true" | "false" as word):
            return word
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return str(-number)
        case ast.List(items) | ast.Tuple(items):
            return [_from_python(item, origin, depth + 1) for item in items]
        case ast.Dict(keys, items):
            table = Table(node.lineno)
            for key, item in zip(keys, items, strict=True):
                name = key.value if isinstance(key, ast.Constant) else None
                table.add(str(name), _from_python(item, origin, depth + 1))
            return table
    raise UsageError(
        f"{origin}, line {node.lineno}, column {node.col_offset + 1}: this is code, not a value",
        "write out its result; the file is read, never evaluated",
    )


def _check_size(text: str, origin: str) -> None:
    """Refuses a document that is too deep or too large, before anything is built from it."""
    count, sizes = 0, dict[str | None, int]()
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, count))
        if isinstance(event, yaml.AliasEvent) and event.anchor in dict(unfinished):
            raise UsageError(f"{origin}: *{event.anchor} refers to no complete anchor")
        if isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = count - before
        if len(unfinished) > MAX_DEPTH:
            raise _too_deep(origin)
        if count > MAX_VALUES:
            raise UsageError(f"{origin}: over the limit of {MAX_VALUES:,} values, aliases expanded")


def _from_yaml(node: yaml.Node, origin: str, depth: int) -> Value:
    if depth > MAX_DEPTH:
        raise _too_deep(origin)
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in _NULLS else str(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml(item, origin, depth + 1) for item in node.value]
    table, merged = Table(node.start_mark.line + 1), list[Value]()
    for pair in node.value:
        key, value = (_from_yaml(each, origin, depth + 1) for each in pair)
        if not isinstance(key, str):
            raise UsageError(f"{origin}, line {table.line}: a key must be a word")
        if key == "<<":
            merged += value if isinstance(value, list) else [value]
        else:
            table.add(key, value)
    for other in merged:
        if not isinstance(other, Table):
            raise UsageError(f"{origin}, line {table.line}: '<<' can merge only mappings")
        table.update({key: value for key, value in other.items() if key not in table})
    return table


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
