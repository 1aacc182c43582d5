"""The flags that several commands share, and those that come from the declared options."""

import inspect
import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, Self, get_origin

from typer import Argument, Context, Option

from imagenet18 import json_output
from imagenet18.cli.help import describe_value
from imagenet18.declarations import Declaration, Scope, check_option, flag
from imagenet18.errors import UsageError, suggest
from imagenet18.formats.states import FINAL, State
from imagenet18.paths import runs_folder
from imagenet18.plan.options import FLEET, Options, seconds_in
from imagenet18.providers import (
    DEFAULT,
    PROVIDERS,
    RENTING,
    choose_provider,
    load_options,
    provider_class,
)
from imagenet18.runs.registry import find_run
from imagenet18.runs.run import Run
from imagenet18.text import warn

Command = Callable[..., None]
_FIX_FOR = {"max_cost": "no price is known there, so limit the time with --max-hours"}
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending or deleting.")]
Detach = Annotated[bool, Option(help="Return once the run has started, and leave it running.")]
DryRun = Annotated[bool, Option(help="Print each node's command and the plan, and start nothing.")]
Requests = Annotated[bool, Option("--requests", help="With --dry-run, print AWS's requests too.")]
Flags = Annotated[
    list[str] | None, Argument(metavar="-- FLAGS", help="Flags for the trainer, or for the script.")
]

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


def run_names() -> list[str]:
    return sorted(path.name for path in runs_folder().glob("*"))


def _note_json(wanted: bool) -> bool:
    json_output.state.wanted |= wanted  # which the config may ask for too
    return wanted


Json = Annotated[
    bool,
    Option("--json", help="Print one JSON document, also on an error.", callback=_note_json),
]
RunName = Annotated[
    str | None,
    Argument(
        metavar="RUN", help="A run, or its --name. Left out, the newest.", autocompletion=run_names
    ),
]
RunNames = Annotated[
    list[str] | None,
    Argument(
        metavar="RUN...",
        help="Runs, or their --name. Left out, the newest.",
        autocompletion=run_names,
    ),
]


class Given(NamedTuple):
    """The options that a flag or the config has given."""

    values: dict[str, Any]
    typed: set[str]  # the names of all the command's parameters that are on the command line

    def only(self, names: Collection[str]) -> "Given":
        return Given({name: v for name, v in self.values.items() if name in names}, self.typed)


@cache
def declared() -> dict[str, Declaration]:
    """Returns every provider's options, each as the first to take it declares it."""
    found: dict[str, Declaration] = {}
    for provider in PROVIDERS:
        for name, declaration in provider_class(provider).options_type.declarations().items():
            found.setdefault(name, declaration)
    return found


@cache
def owners_of(name: str) -> list[str]:
    """Returns the providers that take an option."""
    providers = RENTING if declared()[name].rented else PROVIDERS
    return [each for each in providers if name in provider_class(each).options_type.declarations()]


def in_scope(scope: Scope) -> list[str]:
    return [name for name, declaration in declared().items() if declaration.scope <= scope]


def flags_for(names: Iterable[str], topic: str | None = None, **left_out: str) -> dict[str, Any]:
    """Returns options' annotations for typer. `topic` and `left_out` replace the declared."""
    annotations = {}
    for name in names:
        declaration, owners = declared()[name], owners_of(name)
        heading = topic or declaration.topic
        if len(owners) < len(PROVIDERS) and not (topic or declaration.rented):
            heading = "\n".join(f"With --provider {owner}" for owner in owners)
        shown = left_out.get(name, declaration.left_out)
        annotations[name] = annotation_of(replace(declaration, topic=heading, left_out=shown))
    return annotations


def annotation_of(declaration: Declaration) -> Any:
    """Returns a flag whose value is None unless it is given."""
    repeated = get_origin(declaration.type) is tuple
    option = Option(
        metavar=declaration.metavar,
        help=declaration.help + (" May be repeated." if repeated else ""),
        rich_help_panel=declaration.topic,
        show_default=declaration.left_out or describe_value(declaration.default),
        min=declaration.min,
        max=declaration.max,
        autocompletion=declaration.autocompletion,
    )
    kind = list[str] if repeated else declaration.type
    return Annotated[kind | None, option]


def flags_to_find_runs() -> dict[str, Any]:
    return flags_for(in_scope(Scope.FIND), "To find runs on AWS", region="all")


def read_options(given: Given, provider: str | None = None) -> dict[str, Any]:
    """Checks and anchors the options. With a `provider`, it refuses the flags of any other."""
    values = dict(given.values)
    for name in [name for name in values if name in declared()]:
        declaration, owners = declared()[name], owners_of(name)
        if provider and provider not in owners:
            if name in given.typed:
                problem = f"{flag(name)} is for --provider {' or '.join(owners)}, not {provider}"
                raise UsageError(problem, _FIX_FOR.get(name, "leave it out, or add --provider"))
            if name == "max_cost":
                warn("Note: the config's max-cost is for rented machines, and does nothing here.")
            continue
        check_option(name, declaration, values[name])
        if declaration.anchor and values[name]:
            values[name] = declaration.anchor(values[name])
    return values


def with_options(scope: Scope) -> Callable[[Command], Command]:
    """Gives a command a scope's flags, and passes them as its first argument, as Options."""
    if scope == Scope.FIND:
        return with_flags(flags_to_find_runs(), lambda given: load_options(read_options(given)))
    choices: Any = Literal[tuple(PROVIDERS)]
    provider = Option(
        help="Where to run. --hosts implies ssh, --partition or --login slurm, and --image "
        "kubernetes.",
        show_default=DEFAULT,
        rich_help_panel=FLEET,
    )
    flags = {"provider": Annotated[choices | None, provider], **flags_for(in_scope(scope))}
    return with_flags(flags | {"trainer_flags": Flags}, _launch_options)


def _launch_options(given: Given) -> Options:
    provider = choose_provider(given.values, given.typed)
    options = load_options(read_options(given, provider) | {"provider": provider})
    if not given.values.get("on"):
        return options
    from imagenet18.runs.registry import on_kept_machines

    return on_kept_machines(options, given.typed)


def with_run(command: Command) -> Command:
    """Gives a command the RUN argument and the flags to find it, and passes it as a Run."""

    def gather(given: Given) -> Run:
        return find_run(given.values.get("run"), load_options(read_options(given)))

    return with_flags({"run": RunName, **flags_to_find_runs()}, gather)(command)


def with_flags(
    flags: dict[str, Any], gather: Callable[[Given], Any] = lambda given: given
) -> Callable[[Command], Command]:
    """Gives a command these annotated flags, and as its first argument, `gather` of those given."""

    def decorate(command: Command) -> Command:
        def wrapper(typer_context: Context, **arguments: Any) -> None:
            sources = {name: typer_context.get_parameter_source(name) for name in arguments}
            typed = {name for name, by in sources.items() if by and by.name == "COMMANDLINE"}
            values = {name: arguments.pop(name) for name in flags}
            values = {name: value for name, value in values.items() if value is not None}
            command(gather(Given(values, typed)), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [parameter("typer_context", annotation=Context), *own]
        parameters += [parameter(name, annotation=flags[name], default=None) for name in flags]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        return wrapper

    return decorate


def split_at_dashes(run: str | None, rest: list[str] | None) -> tuple[str | None, list[str]]:
    """Undoes the parser's taking the first word after `--` for RUN, when RUN is left out."""
    after = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if run is not None and [run, *(rest or [])] == after:
        return None, after
    return run, rest or []


class Selection(NamedTuple):
    """Chooses runs by their state and their age, for `ls` and `down`."""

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
