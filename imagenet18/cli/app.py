"""Lists the commands, and turns errors and signals into exit statuses."""

import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from imagenet18 import __version__, json_output
from imagenet18.cli import config
from imagenet18.cli.help import Command, Group, explain_usage_error
from imagenet18.debug import log
from imagenet18.errors import Error
from imagenet18.text import say, warn

_INTERRUPTED = 130

# Each command's module and attribute, and its line in the list. Loading them all would take longer
# than most of them need to run.
_TOPICS = {
    "Start a run": {
        "launch": ("launch", "launch", "Get a fleet, train on it, and bring the model home."),
        "estimate": ("estimate", "estimate", "Estimate a launch's time and price."),
        "doctor": ("doctor", "doctor", "Check that a launch could go ahead."),
        "capacity": (
            "capacity",
            "capacity",
            "Show where AWS has a fleet to rent, and at what price.",
        ),
    },
    "Follow and manage runs": {
        "status": ("status", "status", "Show how a run is doing, and what it has cost."),
        "ls": ("status", "ls", "List your runs."),
        "logs": ("status", "logs", "Print a node's log."),
        "tail": ("status", "tail", "Follow a node's log."),
        "ssh": ("status", "ssh", "Open a shell on a node."),
        "stop": ("stop", "stop", "Checkpoint a run, end it and give its machines back."),
        "resume": ("resume", "resume", "Continue a stopped, failed or lost run."),
        "down": ("stop", "down", "End runs at once, and remove all that was made for them."),
    },
    "Use the results": {
        "fetch": ("status", "fetch", "Bring a run's results to this computer."),
        "eval": ("models", "evaluate", "Score a run or a file of weights."),
        "predict": ("models", "predict", "Classify images with a run or a file of weights."),
        "export": ("models", "export", "Write a model as a plain state dict, or as ONNX."),
        "report": ("report", "report", "Write an HTML report and a DAWNBench TSV."),
        "tensorboard": ("report", "tensorboard", "Open runs in TensorBoard."),
    },
    "Data, schedules and measurements": {
        "data": ("data", "app", "Pack and verify datasets."),
        "schedule": ("schedule", "app", "List, show and check schedules."),
        "rings": ("schedule", "draw_rings", "Draw the recipe's ring orders."),
        "bench": ("bench", "app", "Measure the loader, a training step, or the network."),
    },
}
COMMANDS = {
    name: (topic, *each) for topic, names in _TOPICS.items() for name, each in names.items()
}


def build_app(needed: set[str]) -> typer.Typer:
    """Builds the command line. Commands that are not `needed` are listed but not imported."""
    app = typer.Typer(
        cls=Group,
        help="Train an image classifier, or run your own script, on a GPU fleet or this computer.",
        epilog="To try it: imagenet18 launch --provider local --data demo",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_before_any_command)
    for name, (topic, module, attribute, summary) in COMMANDS.items():
        command: Any = _listed
        if name in needed:
            command = getattr(import_module(f"imagenet18.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            for each in command.registered_commands:
                each.cls = Command
            app.add_typer(command, name=name, cls=Group, short_help=summary, rich_help_panel=topic)
        else:
            app.command(name, cls=Command, short_help=summary, rich_help_panel=topic)(command)
    return app


def _listed() -> None:
    raise AssertionError("a command that is on the command line is always loaded")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"imagenet18 {__version__}")
        raise typer.Exit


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
    except Exception as error:
        if context.invoked_subcommand not in ("stop", "down"):
            raise
        # A typo must not cost money.
        warn(f"Warning: ignoring the config, with any profile or region in it. {error}")


def _join_pip_files(words: list[str]) -> list[str]:
    """Makes one value of `--pip -r FILE`."""
    for at in reversed(range(len(words) - 2)):
        if words[at : at + 2] == ["--pip", "-r"]:
            words[at + 1 : at + 3] = [f"-r {words[at + 2]}"]
    return words


def _run(app: typer.Typer, arguments: list[str]) -> None:
    try:
        status = app(arguments, prog_name="imagenet18", standalone_mode=False)
    except typer.TyperException as error:
        if error.message.startswith("Usage:"):  # a group with no command, whose help this is
            warn(error.message)
            sys.exit(error.exit_code)
        raise explain_usage_error(error) from error
    if status == _INTERRUPTED:
        raise KeyboardInterrupt
    sys.exit(status)


def main() -> None:
    arguments = sys.argv[1:]
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    debug = "--debug" in arguments[:ours]  # anywhere, since people add it at the end
    json_output.state.wanted = "--json" in arguments[:ours]  # even if the rest cannot be parsed
    arguments[:ours] = _join_pip_files([word for word in arguments[:ours] if word != "--debug"])
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):  # any may be closed
        setattr(sys, name, getattr(sys, name) or Path(os.devnull).open(mode))  # noqa: SIM115
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)
    # A config's keys are checked against every command's options, and completion offers them all.
    named = [word for word in arguments if word in COMMANDS][:1]
    everything = (named and config.files()) or "_IMAGENET18_COMPLETE" in os.environ
    try:
        gc.disable()  # imported objects are never garbage, and scanning them slows start and exit
        app = build_app(set(COMMANDS if everything else named))
        gc.freeze()
        gc.enable()
        _run(app, arguments)
    except KeyboardInterrupt as error:
        json_output.report_failure(error)
        sys.exit(_INTERRUPTED)
    except Exception as error:
        log.debug("the command failed", exc_info=True)
        if debug:
            import traceback

            traceback.print_exc()
        if not isinstance(error, Error | OSError):
            error = Error(f"{type(error).__name__}: {error}\nThis is a bug; --debug shows where.")
        warn(f"Error: {error}")
        json_output.report_failure(error)
        sys.exit(error.exit_status if isinstance(error, Error) else 1)
