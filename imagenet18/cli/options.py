"""Turns the declared options into each command's flags."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_origin

from typer import Argument, Context, Option

from imagenet18 import json_output
from imagenet18.cli.help import describe_value
from imagenet18.documents import read_value
from imagenet18.errors import UsageError
from imagenet18.paths import absolute, runs_folder
from imagenet18.plan.options import (
    FLEET,
    READING,
    Declaration,
    OnResume,
    Options,
    Scope,
    check_option,
    flag,
)
from imagenet18.providers import (
    DEFAULT,
    PROVIDERS,
    RENTING,
    choose_provider,
    load_options,
    provider_class,
)
from imagenet18.recipe.architectures import read_arch
from imagenet18.runs.registry import find_run
from imagenet18.runs.run import Run
from imagenet18.text import warn

Command = Callable[..., None]
_FIX_FOR = {"max_cost": "no price is known there, so limit the time with --max-hours"}


def _run_names() -> list[str]:
    return sorted(path.name for path in runs_folder().glob("*"))


def _note_json(wanted: bool) -> bool:
    json_output.state.wanted |= wanted  # which the config may ask for too
    return wanted


Json = Annotated[
    bool,
    Option("--json", help="Print one JSON document, also on an error.", callback=_note_json),
]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending or deleting.")]
Detach = Annotated[bool, Option(help="Return once the run has started, and leave it running.")]
DryRun = Annotated[bool, Option(help="Print each node's command and the plan, and start nothing.")]
Requests = Annotated[bool, Option("--requests", help="With --dry-run, print AWS's requests too.")]
RunName = Annotated[
    str | None,
    Argument(
        metavar="RUN", help="A run, or its --name. Left out, the newest.", autocompletion=_run_names
    ),
]
RunNames = Annotated[
    list[str] | None,
    Argument(
        metavar="RUN...",
        help="Runs, or their --name. Left out, the newest.",
        autocompletion=_run_names,
    ),
]
ModelName = Annotated[
    str | None,
    Argument(
        metavar="WEIGHTS|RUN",
        help="A run, a file, a --logdir or a Hugging Face name. Left out, the newest run.",
        autocompletion=_run_names,
    ),
]
Arch = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The model of a file of weights: a torchvision name, timm:NAME or MODULE:FUNCTION.",
        show_default="as the file says",
    ),
]
CodeFolder = Annotated[
    str | None,
    Option(
        metavar="DIR",
        help="The folder of your code, for --arch MODULE:FUNCTION.",
        show_default="the run's",
    ),
]
Size = Annotated[
    int | None,
    Option(
        min=8,
        max=2048,
        metavar="PX",
        help="Crop images to this size.",
        show_default="the checkpoint's, else 224",
    ),
]
Flags = Annotated[
    list[str] | None, Argument(metavar="-- FLAGS", help="Flags for the trainer, or for the script.")
]


@cache
def declared() -> dict[str, tuple[Field[Any], Declaration, list[str]]]:
    """Returns every provider's options, each with the providers that take it."""
    found: dict[str, tuple[Field[Any], Declaration, list[str]]] = {}
    for name in PROVIDERS:
        for field in fields(provider_class(name).options_type):
            declaration = field.metadata.get("option")
            if declaration and (name in RENTING or not declaration.rented):
                found.setdefault(field.name, (field, declaration, []))[2].append(name)
    return found


def annotation_of(name: str, topic: str | None = None, left_out: str | None = None) -> Any:
    """Returns an option's annotation for typer. `topic` and `left_out` replace the declared."""
    field, declaration, owners = declared()[name]
    kind: Any = field.type
    repeated = get_origin(kind) is tuple
    if not (topic or declaration.rented) and len(owners) < len(PROVIDERS):
        topic = "\n".join(f"With --provider {owner}" for owner in owners)
    option = Option(
        metavar=declaration.metavar,
        help=declaration.help + (" May be repeated." if repeated else ""),
        rich_help_panel=topic or declaration.topic,
        show_default=left_out or declaration.left_out or True,
        **declaration.typer,
    )
    return Annotated[list[str] | None if repeated else kind | None, option]


if TYPE_CHECKING:
    Epochs = int | None
    MaxSide = int | None
    Profile = str | None
    Labels = list[str] | None
    LabelColumn = str | None
    ValFraction = float | None
    ValOnTest = bool
    SkipBad = bool
else:  # for the commands that take only one or two of them
    Epochs, MaxSide = annotation_of("epochs", "Options"), annotation_of("max_side")
    Profile = annotation_of("profile", "Options")
    Labels, LabelColumn, ValFraction, ValOnTest, SkipBad = map(annotation_of, READING)


def reading(labels: list[str] | None, **others: Any) -> dict[str, Any]:
    """Returns a tool's arguments for the options that say how to read a dataset."""
    return {"labels": list(map(absolute, labels or [])), **others}


def read_model(text: str | None) -> str | None:
    return text and read_value(text, read_arch, "--arch")


class Given(NamedTuple):
    """The options that a flag or the config has given."""

    values: dict[str, Any]
    typed: set[str]  # the names of all the command's parameters that are on the command line


def read_options(given: Given, provider: str | None = None) -> dict[str, Any]:
    """Checks and anchors the options. With a `provider`, it refuses the flags of any other."""
    values = dict(given.values)
    for name in [name for name in values if name in declared()]:
        _, declaration, owners = declared()[name]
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

    def gather(given: Given) -> Options:
        if scope == Scope.FIND:
            return load_options(read_options(given))
        provider = choose_provider(given.values, given.typed)
        options = load_options(read_options(given, provider) | {"provider": provider})
        if getattr(options, "on", None):
            from imagenet18.runs.reuse import on_kept_machines

            return on_kept_machines(options, given.typed)
        return options

    names = [name for name, (_, declaration, _) in declared().items() if declaration.scope <= scope]
    defaults = {name: declared()[name][0].default for name in names}
    extra = {name: (annotation_of(name), None if d == () else d) for name, d in defaults.items()}
    if scope == Scope.FIND:
        extra = _for_finding()
    if scope > Scope.FIND:
        choices: Any = Literal[tuple(PROVIDERS)]
        option = Option(
            help="Where to run. --hosts implies ssh, --partition or --login slurm, and --image "
            "kubernetes.",
            show_default=DEFAULT,
            rich_help_panel=FLEET,
        )
        extra = {"provider": (Annotated[choices | None, option], None)} | extra
        extra["trainer_flags"] = Flags, None
    return _adding(extra, gather)


def with_changes(command: Command) -> Command:
    """Gives a command the flags that a resume may change, and passes them as a Given."""
    names = [
        name
        for name, (_, declaration, _) in declared().items()
        if declaration.on_resume in (OnResume.MAY_CHANGE, OnResume.NEW_MACHINES)
    ]
    extra = {name: (annotation_of(name, left_out="as before"), None) for name in names}
    extra |= _for_finding()
    return _adding(extra, lambda given: given)(command)


def with_flags(
    names: list[str], topic: str, defaults: dict[str, str]
) -> Callable[[Command], Command]:
    """Gives a command these options' flags, and passes them as a Given."""
    shown = {
        n: describe_value(f.default)
        for n, (f, _, _) in declared().items()
        if f.default not in (None, ())
    }
    extra = {
        name: (annotation_of(name, topic, (shown | defaults).get(name)), None) for name in names
    }
    return _adding(extra, lambda given: given)


def with_run(command: Command) -> Command:
    """Gives a command the RUN argument and the flags to find it, and passes it as a Run."""

    def gather(given: Given) -> Run:
        return find_run(given.values.get("run"), load_options(read_options(given)))

    return _adding({"run": (RunName, None), **_for_finding()}, gather)(command)


def _for_finding() -> dict[str, tuple[Any, Any]]:
    names = [name for name, (_, each, _) in declared().items() if each.scope == Scope.FIND]
    return {
        name: (
            annotation_of(name, "To find runs on AWS", "all" if name == "region" else None),
            None,
        )
        for name in names
    }


def _adding(
    extra: dict[str, tuple[Any, Any]], gather: Callable[[Given], Any]
) -> Callable[[Command], Command]:
    """Replaces a command's first parameter by `extra`, each an annotation and a default."""

    def decorate(command: Command) -> Command:
        def wrapper(typer_context: Context, **arguments: Any) -> None:
            sources = {name: typer_context.get_parameter_source(name) for name in arguments}
            typed = {name for name, by in sources.items() if by and by.name == "COMMANDLINE"}
            values = {name: arguments.pop(name) for name in extra}
            values = {name: value for name, value in values.items() if value is not None}
            command(gather(Given(values, typed)), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter("typer_context", kind, annotation=Context), *own]
        parameters += [
            inspect.Parameter(n, kind, annotation=a, default=d) for n, (a, d) in extra.items()
        ]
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
