"""Turns the declared options into each command's flags."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_origin

from typer import Argument, Option

from imagenet18.errors import UsageError
from imagenet18.paths import absolute, runs_folder
from imagenet18.plan.options import (
    READING,
    Declaration,
    OnResume,
    Options,
    Scope,
    check_option,
    flag,
)
from imagenet18.providers import PROVIDERS, load_options, provider_class
from imagenet18.recipe.architectures import read_arch
from imagenet18.recipe.values import read_value
from imagenet18.runs.registry import find_run
from imagenet18.text import warn

Command = Callable[..., None]


def _run_names() -> list[str]:
    return sorted(path.name for path in runs_folder().glob("*"))


Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending or deleting.")]
Detach = Annotated[bool, Option(help="Return once the run can go on alone.")]
DryRun = Annotated[bool, Option(help="Print the plan and each node's command.")]
RunName = Annotated[
    str | None, Argument(metavar="RUN", help="Left out, the newest run.", autocompletion=_run_names)
]
RunNames = Annotated[
    list[str] | None, Argument(metavar="RUN", help="One or several.", autocompletion=_run_names)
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
    Option(metavar="NAME", help="A file's model, if it does not say: timm:NAME, MODULE:FUNCTION."),
]
CodeFolder = Annotated[str | None, Option(metavar="DIR", help="The folder that has --arch.")]
Size = Annotated[int | None, Option(min=8, max=2048, help="Left out, the checkpoint's, else 224.")]
Flags = Annotated[
    list[str] | None, Argument(metavar="-- FLAGS", help="For the trainer, or for the script.")
]


@cache
def declared() -> dict[str, tuple[Field[Any], Declaration, list[str]]]:
    """Returns every provider's options, each with the providers that take it."""
    found: dict[str, tuple[Field[Any], Declaration, list[str]]] = {}
    for name in PROVIDERS:
        for field in fields(provider_class(name).options_type):
            if declaration := field.metadata.get("option"):
                found.setdefault(field.name, (field, declaration, []))[2].append(name)
    return found


def annotation_of(name: str) -> Any:
    """Returns an option's annotation for typer."""
    field, declaration, owners = declared()[name]
    kind: Any = field.type
    repeated = get_origin(kind) is tuple
    group = "" if len(owners) == len(PROVIDERS) else f"[{', '.join(owners)}] "
    text = group + declaration.help + (" May be repeated." if repeated else "")
    option = Option(metavar=declaration.metavar, help=text, **declaration.typer)
    return Annotated[list[str] | None if repeated else kind | None, option]


if TYPE_CHECKING:
    Machines = int | None
    GpusPerMachine = int | None
    Epochs = int | None
    MaxSide = int | None
    Profile = str | None
    Labels = list[str] | None
    LabelColumn = str | None
    ValFraction = float | None
    ValOnTest = bool
    SkipBad = bool
else:  # for the commands that take only one or two of them
    Machines, GpusPerMachine, Epochs, MaxSide, Profile = map(
        annotation_of, ("machines", "gpus_per_machine", "epochs", "max_side", "profile")
    )
    Labels, LabelColumn, ValFraction, ValOnTest, SkipBad = map(annotation_of, READING)


def reading(labels: list[str] | None, **others: Any) -> dict[str, Any]:
    """Returns a tool's arguments for the options that say how to read a dataset."""
    return {"labels": list(map(absolute, labels or [])), **others}


def read_model(text: str | None) -> str | None:
    return text and read_value(text, read_arch, "--arch")


def read_options(given: dict[str, Any], provider: str | None = None) -> dict[str, Any]:
    """Checks and anchors the options. With a `provider`, it warns of those that are another's."""
    values = dict(given)
    for name in (name for name in given if name in declared() and given[name] is not None):
        field, declaration, owners = declared()[name]
        if str(declaration.metavar).endswith(",...") and _times_given(name) > 1:
            warn(f"Warning: only the last {flag(name)} counts. To give several, write A,B.")
        foreign = provider and provider not in owners and given[name] != field.default
        ignored = f"Warning: {flag(name)} is for --provider {' or '.join(owners)}, not {provider}"
        try:
            check_option(name, declaration, given[name])
        except UsageError as error:
            if not foreign:
                raise
            ignored += f". Besides, {error.problem}: {error.fix}"
        if foreign:
            warn(f"{ignored}. It is ignored.")
        elif declaration.anchor and given[name]:
            values[name] = declaration.anchor(given[name])
    return values


def _times_given(name: str) -> int:
    words = takewhile(lambda word: word != "--", sys.argv)
    return sum(word.partition("=")[0] in (flag(name), flag(f"no_{name}")) for word in words)


def with_options(scope: Scope) -> Callable[[Command], Command]:
    """Gives a command a scope's flags, and passes them as its first argument, as Options."""

    def gather(given: dict[str, Any]) -> Options:
        provider = load_options(given).provider if scope > Scope.FIND else None
        everything = {name: field.default for name, (field, _, _) in declared().items()}
        values = {name: v for name, v in read_options(given, provider).items() if v is not None}
        options = load_options(everything | values)
        if getattr(options, "on", None):
            from imagenet18.runs.reuse import on_kept_machines

            return on_kept_machines(options, [name for name in given if _times_given(name)])
        return options

    names = [name for name, (_, declaration, _) in declared().items() if declaration.scope <= scope]
    defaults = {name: declared()[name][0].default for name in names}
    extra = {name: (annotation_of(name), None if d == () else d) for name, d in defaults.items()}
    if scope > Scope.FIND:
        choices: Any = Literal[tuple(PROVIDERS)]
        about = (
            f"Where the nodes are. Left out, as other options imply, else {next(iter(PROVIDERS))}."
        )
        extra = {"provider": (Annotated[choices | None, Option(help=about)], None)} | extra
        extra["trainer_flags"] = Flags, None
    return _adding(extra, gather)


def with_changes(command: Command) -> Command:
    """Gives a command the flags that a resume may change, and passes those given as a dict."""
    names = [
        name
        for name, (_, declaration, _) in declared().items()
        if declaration.on_resume in (OnResume.MAY_CHANGE, OnResume.NEW_MACHINES)
        or declaration.scope == Scope.FIND
    ]
    extra = {name: (annotation_of(name), None) for name in names}
    return _adding(extra, lambda given: {k: v for k, v in given.items() if v is not None})(command)


def with_flags(names: list[str]) -> Callable[[Command], Command]:
    """Gives a command these options' flags, and passes those given as a dict."""
    extra = {name: (annotation_of(name), None) for name in names}
    return _adding(extra, lambda given: {k: v for k, v in given.items() if v is not None})


def with_run(command: Command) -> Command:
    """Gives a command the RUN argument and the flags to find it, and passes it as a Run."""
    extra: dict[str, tuple[Any, Any]] = {"run": (RunName, None)}
    extra |= {
        n: (annotation_of(n), None) for n, d in declared().items() if d[1].scope == Scope.FIND
    }
    return _adding(extra, lambda given: find_run(given["run"], load_options(read_options(given))))(
        command
    )


def _adding(
    extra: dict[str, tuple[Any, Any]], gather: Callable[[dict[str, Any]], Any]
) -> Callable[[Command], Command]:
    """Replaces a command's first parameter by `extra`, each an annotation and a default."""

    def decorate(command: Command) -> Command:
        def wrapper(**given: Any) -> None:
            command(gather({name: given.pop(name) for name in extra}), **given)

        _, *parameters = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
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
