"""Lays out --help by topic, and explains a word that is no command or option."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from imagenet18.errors import UsageError, suggest

_FIRST_COLUMN = 24


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a repeated flag that takes a list with commas, as only the last would count."""
        _, _, typed = self.make_parser(ctx).parse_args(list(args))
        for each in typed:
            if str(each.metavar).endswith(",...") and typed.count(each) > 1:
                raise UsageError(f"{each.opts[0]} is given twice", "to give several, write A,B")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return [
            "[OPTIONS]",
            *(f"{a.metavar}" if a.required else f"[{a.metavar}]" for a in arguments),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_topics(formatter, _parameter_rows(self, ctx))


class Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        rows = [
            (each.rich_help_panel or "Commands", name, each.get_short_help_str(200))
            for name, each in commands.items()
        ]
        _write_topics(formatter, [*rows, *_parameter_rows(self, ctx)])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not (args[0].startswith("-") or ctx.resilient_parsing):
            fix = suggest(args[0], self.commands, f"`{ctx.command_path} --help` lists them")
            raise UsageError(f"there is no command {args[0]!r}", fix)
        return super().resolve_command(ctx, args)


def explain_usage_error(error: Any) -> UsageError:
    """Rewords an error of typer's parser, whose own suggestions are often far off."""
    if not (context := getattr(error, "ctx", None)):
        return UsageError(error.format_message())
    pointer = f"`{context.command_path} --help` lists the options"
    if not hasattr(error, "possibilities"):
        return UsageError(error.format_message(), pointer)
    from imagenet18.recipe.flags import flag_names

    name, parameters = error.option_name, context.command.get_params(context)
    if name in flag_names() and any(each.name == "trainer_flags" for each in parameters):
        return UsageError(f"{name} is a trainer flag", f"put it last, after `--`: ... -- {name}")
    known = [f for each in parameters for f in (*each.opts, *each.secondary_opts) if f[:2] == "--"]
    return UsageError(f"there is no option {name}", suggest(name, known, pointer))


def _write_topics(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    """Writes each row under its topic, or under each of several, which are given a line each."""
    topics: dict[str, list[tuple[str, str]]] = {}
    for names, term, text in rows:
        for name in names.splitlines():
            topics.setdefault(name, []).append((term, text))
    for name, terms in topics.items():
        with formatter.section(name):
            formatter.write_dl(terms, col_max=_FIRST_COLUMN)


def _parameter_rows(command: Any, context: Any) -> list[tuple[str, str, str]]:
    arguments, options = [], []
    for each in command.get_params(context):
        if each.param_type_name == "argument":
            arguments.append(("Arguments", each.metavar, each.help))
        else:
            default = _default(each, context)
            text = f"{each.help} [default: {default}]" if default else each.help
            options.append((each.rich_help_panel or "Options", _spelling(each), text))
    return arguments + sorted(options, key=lambda row: row[0] != "Options")


def _spelling(option: Any) -> str:
    flags = ", ".join(sorted(option.opts, key=len))
    if option.is_flag:
        is_off = option.default is False or option.show_default == "off"
        return flags if is_off else ", ".join([flags, *option.secondary_opts])
    choices = option.type_descriptor.choices
    return f"{flags} {'|'.join(choices) if choices else option.metavar or 'N'}"


def _default(option: Any, context: Any) -> str | None:
    """Describes what holds if the option is left out. One such as --version has no default."""
    configured = context.lookup_default(option.name)
    if configured is None and isinstance(option.show_default, str):
        return option.show_default
    if option.is_eager or not option.expose_value:
        return None
    if configured is None:
        return describe_value(option.default)
    return f"{describe_value(configured)}, from the config"


def describe_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ", ".join(value) or "none"
    return "none" if value is None else str(value)
