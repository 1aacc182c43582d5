"""Reads imagenet18.yaml: defaults for options. The working folder's wins over the user's.

A top-level key serves every command that has the option; under a command's name, only that one.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from imagenet18 import documents
from imagenet18.documents import Reader, Table, Value, boolean, read_table, text
from imagenet18.errors import UsageError
from imagenet18.text import warn

FILE = "imagenet18.yaml"
# Meant for another command, these would do harm in this one, so they count only in its section.
_ONLY_IN_A_SECTION = {
    "down": {"all", "purge", "region"},
    "ls": {"region"},
    "capacity": {"region"},
    "eval": {"data", "labels", "label_column", "val_on_test", "skip_bad"},
    "predict": {"size", "arch"},
    "export": {"arch"},
    "data": {"name", "instance_type", "capacity_reservation", "zone", "ami", "python", "disk_gb"},
    **{name: {"val_fraction", "skip_bad"} for name in ("launch", "doctor", "bench")},
    "estimate": {"val_fraction", "skip_bad", "all"},
}

# In a config, these would have `down` pass over a run that it was told to end.
_ONLY_AS_FLAGS = {"down": {"state", "older_than"}}
_LIMITS = ("max_cost", "max_hours")
_LIKE_LAUNCH = ("doctor", "estimate")  # they must see the launch that they check


def files() -> list[Path]:
    """Returns the config files that exist, the weakest first."""
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    paths = [folder / FILE for folder in (user, user / "imagenet18", Path())]
    return [p for path in paths for p in (path.with_suffix(".yml"), path) if os.path.lexists(p)]


def load_defaults(root: typer.Context) -> dict[str, Any]:
    """Returns the defaults in the nested form of click's `default_map`."""
    for path in Path().glob("*[iI]mage[nN]et18*"):
        if re.fullmatch(r"(?i)\.?imagenet18\.ya?ml(\.txt)?", path.name) and not any(
            map(path.samefile, files())
        ):
            warn(f"Warning: {path} is not read. A config is named {FILE}.")
    defaults: dict[str, Any] = {}
    for path in files():
        if table := documents.parse(documents.read_text(path), str(path)):
            if not isinstance(table, Table):
                raise UsageError(f"{path} is not a list of options", "write `option: value` a line")
            _apply(table, root, str(path), defaults)
    return defaults


def _apply(table: Table, root: typer.Context, origin: str, defaults: dict[str, Any]) -> None:
    from imagenet18.cli.options import declared
    from imagenet18.declarations import OnResume
    from imagenet18.providers import IMPLIED_BY

    readers = {path: _readers(command, root) for path, command in _leaves(root.command, ())}
    groups = {path[0] for path in readers}
    sections = {k: v for k, v in table.items() if k in groups and isinstance(v, Table)}
    shared = _without(table, sections)
    for name, keys in {"": shared, **sections}.items():
        place = f"{origin}, {name}" if name else origin
        known = [key for path, own in readers.items() if name in ("", path[0]) for key in own]
        read_table(keys, dict.fromkeys(known, repr), place)
        for key in (*_LIMITS, "provider", *IMPLIED_BY):
            if key in keys and not keys[key]:
                raise UsageError(f"{place}: {key} has no value", "give one, or remove the key")
        for key in keys.keys() & _ONLY_AS_FLAGS.get(name, ()):
            raise UsageError(f"{place}: {key} can only be a flag", "remove the key")
    changeable = {name for name, each in declared().items() if each.on_resume != OnResume.FIXED}
    for path, own in readers.items():
        barred = changeable if path == ("resume",) else _ONLY_IN_A_SECTION.get(path[0], ())
        mine = _without(shared, barred)
        if path[0] in _LIKE_LAUNCH:
            mine |= _without(_given(sections, "launch"), {"json"})
        mine |= _given(sections, path[0])
        mine = _without(mine, _ONLY_AS_FLAGS.get(path[0], ()))
        target = defaults
        for name in path:
            target = target.setdefault(name, {})
        target |= dict(read_table(_without(mine, mine.keys() - own.keys()), own, origin).values())


def _given(sections: dict[str, Table], name: str) -> Table:
    section = sections.get(name, Table(0))
    return _without(section, [key for key, value in section.items() if value is None])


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
    """Returns a reader for each spelling of each option, which gives its name and its value."""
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
        if isinstance(value, list) and str(option.metavar).endswith(",..."):
            value = ",".join(map(text, value))
        given: Any = value if isinstance(value, list) and option.multiple else [value]
        given = list(map(text, given)) if option.multiple else text(value)
        try:
            option.process_value(context, given)
        except typer.BadParameter as error:
            raise ValueError(f"what {option.opts[0]} takes: {error.message}") from None
        return option.name, given

    return read
