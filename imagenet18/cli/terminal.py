"""Asks the user, and shows a run while the controller sees it through."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats.states import State
from imagenet18.json_output import print_json
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.runs.controller import run_with_restarts
from imagenet18.runs.observe import follow_run
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import clear_for_launch
from imagenet18.runs.run import Run
from imagenet18.runs.start import new_run, start
from imagenet18.runs.status import remove_leftovers, status_of
from imagenet18.text import clean, command, warn
from imagenet18.views.plan import print_summary
from imagenet18.views.status import print_status
from imagenet18.views.tensorboard import write_tensorboard


@dataclass(frozen=True)
class Terminal:
    """Talks to the user on standard error, which leaves standard output to the result."""

    yes: bool

    def log(self, text: str) -> None:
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
    provider, plan = clear_for_launch(options, Planner(options), Terminal(yes))
    remove_leftovers(options)
    run = new_run(provider, plan)
    run_on_screen(run, plan, detach)
    return run


def run_on_screen(run: Run, plan: Plan, detach: bool) -> None:
    """Starts an attempt, and unless `detach`, shows the run until it has ended and is fetched."""
    from imagenet18.views.live import Screen

    screen = Screen(lambda: run.record, plan.warnings)
    try:
        with screen.showing():
            if detach:
                start(run, plan, screen.log)
            else:
                run_with_restarts(run, plan, lambda: screen.watch(follow_run(run)), screen.log)
    finally:
        if not (run.record.is_starting or run.record.final):
            hourly = run.record.attempts[-1].hourly_usd
            cost = f", at ${hourly:,.2f} an hour" if hourly else ""
            warn(f"{run.name} goes on without this command{cost}.")
            warn(f"  Watch it:  {command('status --watch', run.name)}")
            warn(f"  Stop it:   {command('stop', run.name)}")


def show_status(run: Run, json: bool, with_cause: bool = True) -> None:
    status = status_of(run)
    if json:  # a run that was stopped early has no cause, but its command still fails
        stopped = status["state"] == State.STOPPED and not with_cause
        print_json(status | {"error": status["error"] or "it was stopped"} if stopped else status)
    else:
        print_status(status, with_cause)


def show_outcome(run: Run, json: bool, with_cause: bool = False) -> None:
    """Prints the status of a run that this command has started or stopped."""
    if run.record.fetched and run.record.schedule and find_spec("tensorboard"):
        with ignoring(OSError):  # `imagenet18 tensorboard` writes it again
            write_tensorboard(run.folder)
    if run.write_error:
        warn(f"Warning: the run's record could not be saved: {run.write_error}")
    show_status(run, json, with_cause)


def raise_unless_well(run: Run) -> None:
    """Raises unless the run has succeeded or is still going."""
    state = run.record.state
    if run.record.final and state != State.SUCCEEDED:
        verb = state if state == State.FAILED else f"was {state}"
        cause = f": {run.record.error}" if run.record.error else ""
        raise Error(f"{run.name} {verb}{cause}\nIts logs: {command('logs --all', run.name)}")
