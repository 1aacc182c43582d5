from imagenet18.cli.options import Json, RunName, with_options
from imagenet18.cli.terminal import show_outcome
from imagenet18.declarations import Scope
from imagenet18.plan.options import Options
from imagenet18.runs import stop as stopping
from imagenet18.runs.registry import find_run
from imagenet18.text import warn


@with_options(Scope.FIND)
def stop(where: Options, run: RunName = None, json: Json = False) -> None:
    """Checkpoint a run, end it and give its machines back.

    \b
    Example: imagenet18 stop imagenet-16
    """
    found = find_run(run, where, to_end=True)
    ended = found.record.final and not found.is_being_restarted()
    warn(f"{found.name} had already ended." if ended else f"Stopping {found.name}")
    stopping.stop(found, warn)
    stopping.finalize(found, warn)
    show_outcome(found, json, with_cause=True)
