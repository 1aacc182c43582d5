"""YAML, JSON or a Python literal, as people save them, to lists, dicts and text.

Every scalar stays text, and `values` gives it a type once its key is known. That is why `1e-4`,
`"128"` and `010` mean what they look like. Nothing is ever evaluated.
"""

import ast
import codecs
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import yaml

from imagenet18.errors import UsageError

Value: TypeAlias = "str | list[Value] | Table | None"

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # counted with aliases expanded
MAX_DEPTH = 20

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_ODD_SPACES = dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), " ") | dict.fromkeys(
    map(ord, "\ufeff\u200b\x1a"), ""
)


class Table(dict[str, Value]):
    """A mapping whose keys are folded to `lower_snake_case`, and which knows where it stood."""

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
    """A small text file, in whichever encoding and line endings an editor gave it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MB", "check that it is the right file")
    if "\0" in (text := decode_text(raw)):
        raise UsageError(f"{path} is not a text file", "save it as plain text, in UTF-8")
    return text


def decode_text(raw: bytes) -> str:
    return re.sub(r"\r+\n?", "\n", _decode(raw)).translate(_ODD_SPACES)


def parse(text: str, origin: str) -> Value:
    if literal := _python_literal(text):
        return _from_python(literal, origin, depth=0)
    try:
        # YAML forbids tabs as indentation, but editors insert them.
        text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
        return _YamlReader(text, origin).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"{place}: not valid YAML: {problem}", "check the brackets and indentation up to there"
        ) from error


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _too_deep(origin: str) -> UsageError:
    return UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels")


def _python_literal(text: str) -> ast.expr | None:
    """The syntax tree of a Python literal or of JSON. Their quoted keys tell them from YAML."""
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


class _YamlReader:
    """Builds values from PyYAML's events, so that each limit stops it before the work is done."""

    def __init__(self, text: str, origin: str) -> None:
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        self._events: Iterator[yaml.Event] = yaml.parse(text, loader)
        self._origin = origin
        self._anchors: dict[str | None, tuple[Value, int]] = {}
        self._count = 0

    def document(self) -> Value:
        documents = [
            self._value(next(self._events), depth=0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        found = [document for document in documents if document is not None]
        if len(found) > 1:
            raise UsageError(f"{self._origin} holds several YAML documents", "keep one of them")
        return found[0] if found else None

    def _value(self, event: yaml.Event, depth: int) -> Value:
        line = event.start_mark.line + 1 if event.start_mark else 0
        if depth > MAX_DEPTH:
            raise _too_deep(self._origin)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} names no complete anchor above it")
            value, size = self._anchors[event.anchor]
            self._charge(size, line)
            return value

        before = self._count
        self._charge(1, line)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self._children(depth))
        else:
            value = self._table(line, depth)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = (value, self._count - before)
        return value

    def _children(self, depth: int) -> Iterator[Value]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._value(event, depth + 1)

    def _table(self, line: int, depth: int) -> Table:
        table = Table(line)
        merged: list[Value] = []
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key, str):
                raise self._error(line, "a key must be a word")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            else:
                table.add(key, value)
        for other in merged:
            if not isinstance(other, Table):
                raise self._error(line, "'<<' can merge only mappings")
            table.update({key: value for key, value in other.items() if key not in table})
        return table

    def _charge(self, values: int, line: int) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            raise self._error(line, f"over the limit of {MAX_VALUES:,} values, aliases expanded")

    def _error(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self._origin}, line {line}: {problem}")
