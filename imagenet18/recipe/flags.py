"""Reads the trainer's settings from its command line, and writes them as one."""

import argparse
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

from imagenet18.declarations import Declaration, flag
from imagenet18.errors import UsageError, suggest
from imagenet18.recipe.settings import SETTINGS, TrainConfig, read_setting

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
    names = [name for name in SETTINGS if name in given]
    return {name: read_setting(name, given[name], "trainer flag ") for name in names}, words


def flag_names() -> list[str]:
    return [name for action in flag_parser()._actions for name in action.option_strings]


def to_flags(settings: TrainConfig) -> list[str]:
    """Returns the flags that `parse_flags` reads back as these settings."""
    argv = []
    for name, declared in SETTINGS.items():
        value = getattr(settings, name)
        # With --pretrained, a model that is left out would be looked for in the weights.
        if value == declared.default and not (name == "arch" and settings.pretrained):
            continue
        if isinstance(value, tuple):
            argv += [flag(name), ",".join(map(str, value))]
        elif value is True:
            argv.append(flag(name))
        elif (name, value) == ("precision", "fp16"):
            argv.append("--fp16")
        elif str(value).startswith("-"):
            argv.append(f"{flag(name)}={value}")
        else:
            argv += [flag(name), str(value)]
    return argv


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"trainer flags: {message}")


@cache
def flag_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m training",
        usage="imagenet18 launch [OPTIONS] -- [FLAGS]\n       %(prog)s DATA [FLAGS]",
        description="The trainer's flags. A schedule's own settings replace the defaults, and "
        "flags replace both. DATA is a dataset's folder, `demo` or `synthetic`.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, setting in SETTINGS.items():
        if setting.topic:
            group = parser.add_argument_group(setting.topic)
        _add_flag(group, name, setting)
        if name == "precision":
            about = "the same as --precision fp16"
            group.add_argument(
                "--fp16", dest="precision", action="store_const", const="fp16", help=about
            )
    parser.add_argument(*_IGNORED_SWITCHES, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(*_IGNORED_OPTIONS, help=argparse.SUPPRESS)
    return parser


def _add_flag(parser: argparse._ArgumentGroup, name: str, setting: Declaration) -> None:
    about = setting.help
    spellings = [flag(name), *setting.aliases]
    if setting.default is not False:
        default = "" if setting.default is None else f" (default: {setting.default})"
        parser.add_argument(*spellings, dest=name, metavar="X", help=about + default)
        return
    parser.add_argument(*spellings, dest=name, action="store_const", const="true", help=about)
    if setting.tuned:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        about = f"undo a schedule's {name}"
        parser.add_argument(
            flag(opposite), dest=name, action="store_const", const="false", help=about
        )
