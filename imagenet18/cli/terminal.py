"""The person at the keyboard: asking them, and seeing a run through in front of them."""

import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec

from imagenet18.errors import Error, UsageError
from imagenet18.plan.money import parse_duration
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.runs import recovery
from imagenet18.runs.follow import follow_events
from imagenet18.runs.planning import anchored, plan_launch
from imagenet18.runs.preflight import clear_for_launch
from imagenet18.runs.run import Run
from imagenet18.runs.start import new_run, start
from imagenet18.runs.status import status_of
from imagenet18.runs.stop import finish, restarts_are_forbidden
from imagenet18.text import clean, command, print_json, warn
from imagenet18.views.plan import print_summary
from imagenet18.views.status import print_status


@dataclass(frozen=True)
class Terminal:
    """All of it goes to standard error, which leaves standard output to the result."""

    yes: bool

    def tell(self, text: str) -> None:
        warn(text)

    def show(self, plan: Plan) -> None:
        with redirect_stdout(sys.stderr):
            print_summary(plan)

    def confirm(self, question: str) -> None:
        if not self.yes and not sys.stdin.isatty():
            raise UsageError(f"there is no terminal to ask: {question}", "add --yes")
        if not self.yes and not self.accepts(question):
            raise UsageError("the answer was no, so nothing was done")

    def accepts(self, question: str) -> bool:
        if self.yes or not sys.stdin.isatty():
            return False
        print(f"{clean(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def launch_run(options: Options, yes: bool, detach: bool) -> Run:
    provider, plan = clear_for_launch(anchored(options), plan_launch, Terminal(yes))
    carry_out(run := new_run(provider, plan), plan, detach)
    return run


def carry_out(run: Run, plan: Plan, detach: bool) -> None:
    """Starts an attempt, and unless `detach`, follows the run to its end and brings it home."""
    from imagenet18.views.live import Screen

    screen = Screen(lambda: run.record)
    try:
        with screen.showing():
            start(run, plan, screen.tell, followed=not detach)
            if not detach:
                with recovery.following(run):
                    recovery.see_through(run, lambda: screen.watch(follow_events(run)), screen.tell)
    finally:
        if run.record.state == "running":
            with suppress(OSError):  # after SIGHUP there is no terminal
                warn(_how_to_go_on(run))
    if not detach:
        asked_to_stop = restarts_are_forbidden(run)
        bring_home(run, keep=bool(parse_duration(run.options.keep, "--keep")) and not asked_to_stop)


def bring_home(run: Run, keep: bool = False) -> None:
    from imagenet18.views.tensorboard import write_tensorboard

    finish(run, warn, keep)
    if find_spec("tensorboard"):
        write_tensorboard(run.folder)


def show_outcome(run: Run, json: bool) -> None:
    """Raises unless the run has succeeded or is still going."""
    status = status_of(run)
    if json:
        print_json(status)
    else:
        print_status(status | {"error": None})
    raise_unless_well(run)


def raise_unless_well(run: Run) -> None:
    if run.record.final and run.record.state != "succeeded":
        verb = {"failed": "failed", "lost": "was lost", "stopped": "was stopped"}[run.record.state]
        cause = f": {run.record.error}" if run.record.error else ""
        raise Error(f"{run.name} {verb}{cause}\nThe whole story: {command('logs --all', run.name)}")


def _how_to_go_on(run: Run) -> str:
    hourly = run.record.attempts[-1].hourly_usd
    cost = f", at ${hourly:,.2f} an hour" if hourly else ""
    return (
        f"{run.name} goes on without this command{cost}.\n"
        f"  Watch it:  {command('status --watch', run.name)}\n"
        f"  Stop it:   {command('stop', run.name)}"
    )
