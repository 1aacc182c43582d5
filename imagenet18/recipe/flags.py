"""Reads the trainer's settings from its command line, and writes them as one."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

from imagenet18.documents import read_value
from imagenet18.errors import UsageError, suggest
from imagenet18.recipe.settings import TrainConfig, flag_of

# The original trainer's flags that have nothing left to do here.
_IGNORED_SWITCHES = ("--distributed", "--skip-auto-shutdown")
_IGNORED_OPTIONS = ("--local_rank", "--local-rank")


def parse_flags(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings that the flags give, and the words that are not flags."""
    parsed, words = flag_parser().parse_known_args(argv)
    for word in words:
        if word.startswith("-"):
            name = word.partition("=")[0]
            fix = suggest(name, flag_names(), "`imagenet18 launch -- --help` lists them all")
            raise UsageError(f"unknown trainer flag {name!r}", fix)
    given = vars(parsed)
    settings = {
        f.name: read_value(given[f.name], f.metadata["read"], f"trainer flag {flag_of(f.name)}")
        for f in fields(TrainConfig)
        if f.name in given
    }
    return settings, words


def flag_names() -> list[str]:
    return [flag for action in flag_parser()._actions for flag in action.option_strings]


def to_flags(settings: TrainConfig) -> list[str]:
    """Returns the flags that `parse_flags` reads back as these settings."""
    argv = []
    for f in fields(TrainConfig):
        value = getattr(settings, f.name)
        # With --pretrained, a model that is left out would be looked for in the weights.
        if value == f.default and not (f.name == "arch" and settings.pretrained):
            continue
        if isinstance(value, tuple):
            argv += [flag_of(f.name), ",".join(map(str, value))]
        elif value is True:
            argv.append(flag_of(f.name))
        elif (f.name, value) == ("precision", "fp16"):
            argv.append("--fp16")
        elif str(value).startswith("-"):
            argv.append(f"{flag_of(f.name)}={value}")
        else:
            argv += [flag_of(f.name), str(value)]
    return argv


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"trainer flags: {message}")


def flag_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m training",
        usage="imagenet18 launch [OPTIONS] -- [FLAGS]\n       %(prog)s DATA [FLAGS]",
        description="The trainer's flags. A schedule's own settings replace the defaults, and "
        "flags replace both. DATA is a dataset's folder, `demo` or `synthetic`.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for setting in fields(TrainConfig):
        if topic := setting.metadata.get("topic"):
            group = parser.add_argument_group(topic)
        _add_flag(group, setting)
        if setting.name == "precision":
            about = "the same as --precision fp16"
            group.add_argument(
                "--fp16", dest="precision", action="store_const", const="fp16", help=about
            )
    parser.add_argument(*_IGNORED_SWITCHES, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(*_IGNORED_OPTIONS, help=argparse.SUPPRESS)
    return parser


def _add_flag(parser: argparse._ArgumentGroup, setting: Field[Any]) -> None:
    name = setting.name
    about = setting.metadata["about"]
    spellings = [flag_of(name), *setting.metadata["aliases"]]
    if setting.default is not False:
        default = "" if setting.default is None else f" (default: {setting.default})"
        parser.add_argument(*spellings, dest=name, metavar="X", help=about + default)
        return
    parser.add_argument(*spellings, dest=name, action="store_const", const="true", help=about)
    if setting.metadata["tuned"]:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        about = f"undo a schedule's {name}"
        parser.add_argument(
            flag_of(opposite), dest=name, action="store_const", const="false", help=about
        )
