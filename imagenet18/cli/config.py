"""imagenet18.yaml: defaults for options. The working folder's wins over the user's.

A top-level key serves every command that has the option; under a command's name, only that one.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from imagenet18.cli.options import CHANGEABLE
from imagenet18.errors import UsageError
from imagenet18.recipe import document
from imagenet18.recipe.document import Table, Value
from imagenet18.recipe.values import Reader, boolean, read_table, text

FILE = "imagenet18.yaml"

# Meant for one command, these would do harm in another.
_ONLY_IN_A_SECTION = {
    *(("down", key) for key in ("all", "purge", "region")),
    *(("resume", key) for key in CHANGEABLE),
    ("ls", "region"),
    ("eval", "data"),
}


def files() -> list[Path]:
    """Those that exist, the weakest first."""
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    places = (user_folder / FILE, user_folder / "imagenet18" / FILE, Path(FILE))
    return [path for path in places if path.exists()]


def load_defaults(root: typer.Context) -> dict[str, Any]:
    """In the nested form of click's `default_map`."""
    defaults: dict[str, Any] = {}
    for path in files():
        if table := document.parse(document.read_text(path), str(path)):
            if not isinstance(table, Table):
                raise UsageError(f"{path} is not a list of options", "write `option: value` a line")
            _apply(table, root, str(path), defaults)
    return defaults


def _apply(table: Table, root: typer.Context, origin: str, defaults: dict[str, Any]) -> None:
    commands = list(_leaves(root.command, ()))
    readers = {path: _readers(command, root) for path, command in commands}
    groups = {path[0] for path, _ in commands}
    sections = {k: v for k, v in table.items() if k in groups and isinstance(v, Table)}
    shared = _without(table, sections)

    def check_keys(keys: Table, paths: list[tuple[str, ...]], place: str) -> None:
        known: dict[str, Reader[Any]] = {key: repr for path in paths for key in readers[path]}
        read_table(keys, known, place)

    check_keys(shared, list(readers), origin)
    for name, section in sections.items():
        check_keys(section, [path for path in readers if path[0] == name], f"{origin}, {name}")

    for path, own in readers.items():
        mine = Table(table.line)
        mine |= {k: v for k, v in shared.items() if (path[0], k) not in _ONLY_IN_A_SECTION}
        mine |= sections.get(path[0], {})
        target = defaults
        for name in path:
            target = target.setdefault(name, {})
        target |= dict(read_table(_without(mine, mine.keys() - own.keys()), own, origin).values())


def _without(table: Table, keys: Any) -> Table:
    rest = Table(table.line)
    rest.repeated = table.repeated
    rest |= {key: value for key, value in table.items() if key not in keys}
    return rest


def _leaves(command: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not hasattr(command, "commands"):
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from _leaves(child, (*path, name))


def _readers(command: Any, context: typer.Context) -> dict[str, Reader[tuple[str, Any]]]:
    """For each spelling of each option, a reader that gives the parameter's name and value."""
    return {
        flag[2:].replace("-", "_"): _reader(option, flag in option.secondary_opts, context)
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    }


def _reader(option: Any, negated: bool, context: typer.Context) -> Reader[tuple[str, Any]]:
    def read(value: Value) -> tuple[str, Any]:
        if option.is_flag:
            return option.name, boolean(value) != negated
        if isinstance(value, Table) and option.multiple:
            raise ValueError("a list, such as [team=vision]")
        given: Any = value if isinstance(value, list) and option.multiple else [value]
        given = list(map(text, given)) if option.multiple else text(value)
        try:
            option.process_value(context, given)
        except typer.BadParameter as error:
            raise ValueError(f"what {option.opts[0]} takes: {error.message}") from None
        return option.name, given

    return read
