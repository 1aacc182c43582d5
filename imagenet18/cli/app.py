"""The command line: its commands, and how errors and signals become exit statuses."""

import signal
import sys
from typing import Annotated

import typer

from imagenet18 import __version__
from imagenet18.cli import config, evaluate, launch, logs, ls, rings, schedule, status, stop
from imagenet18.errors import Error
from imagenet18.views.text import say, warn

app = typer.Typer(
    help='Train ResNet-50 on a GPU fleet with the "ImageNet in 18 minutes" recipe.',
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("launch")(launch.launch)
app.command("status")(status.status)
app.command("ls")(ls.ls)
app.command("logs")(logs.logs)
app.command("tail")(logs.tail)
app.command("stop")(stop.stop)
app.command("eval")(evaluate.evaluate)
app.command("rings")(rings.rings)
app.add_typer(schedule.app, name="schedule")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"imagenet18 {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    try:
        context.default_map = config.load_defaults(context)
    except Error as error:
        if context.invoked_subcommand not in ("stop", "down"):
            raise
        warn(f"Warning: ignoring the config. {error.problem}")  # a typo must not cost money


def main() -> None:
    arguments = sys.argv[1:]
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    debug = "--debug" in arguments[:ours]  # anywhere, since people add it at the end
    arguments[:ours] = [argument for argument in arguments[:ours] if argument != "--debug"]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)
    try:
        app(arguments, prog_name="imagenet18")
    except Exception as error:
        if debug:
            import traceback

            traceback.print_exc()
        if isinstance(error, Error | OSError):
            warn(f"Error: {error}")
        else:
            warn(f"Error: {type(error).__name__}: {error}\nThis is a bug; --debug shows where.")
        sys.exit(error.exit_status if isinstance(error, Error) else 1)
