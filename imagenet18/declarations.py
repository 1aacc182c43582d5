"""The one way to declare a setting: an option of a launch, or a flag of the trainer.

Each is a dataclass's field. Its name gives its flag and its key in a file, and its type gives what
the flag takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Enum, IntEnum
from functools import cache
from typing import Any

from imagenet18.errors import UsageError


class Scope(IntEnum):
    """Which commands take an option. Each scope includes those before it."""

    FIND = 1  # all that look for a run
    ESTIMATE = 2
    LAUNCH = 3


class OnResume(Enum):
    FIXED = "stays as it was launched"
    FORGOTTEN = "applies only to the launch, and is not stored"
    MAY_CHANGE = "may be given again"
    NEW_MACHINES = "may be given again, and then other machines are rented"


@dataclass(frozen=True)
class Declaration:
    default: Any
    help: str
    metavar: str | None = None
    type: Any = None  # the field's
    topic: str | None = None  # its heading in the help; a provider's own go under the provider
    left_out: str | None = None  # the default in words, where its value does not say
    aliases: tuple[str, ...] = ()
    autocompletion: Callable[[], list[str]] | None = None
    min: float | None = None
    max: float | None = None
    # Takes its text, and raises ValueError saying what to give. A trainer flag's returns the value.
    check: Callable[[Any], Any] | None = None
    anchor: Callable[[Any], Any] | None = None  # makes a path mean the same from any folder
    scope: Scope = Scope.LAUNCH
    on_resume: OnResume = OnResume.FIXED
    resets: str | None = None  # the option that is worked out again if a resume changes this one
    rented: bool = False  # only for machines that are rented
    tuned: bool = False  # a schedule may hold it


def option(default: Any, help: str, metavar: str | None = None, **traits: Any) -> Any:
    """Returns a declared field. `traits` are the other fields of Declaration."""
    declared = Declaration(default, help, metavar, **traits)
    return field(default=default, metadata={"declared": declared})


@cache
def declarations(table: type) -> dict[str, Declaration]:
    declared = [each for each in fields(table) if each.metadata]
    return {each.name: replace(each.metadata["declared"], type=each.type) for each in declared}


def check_option(name: str, declared: Declaration | None, value: Any) -> None:
    if not (declared and declared.check):
        return
    for each in value if isinstance(value, list | tuple) else [value]:
        try:
            declared.check(str(each))
        except ValueError as error:
            raise UsageError(f"{flag(name)} cannot be {each!r}", str(error)) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
