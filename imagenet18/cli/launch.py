"""`launch`, and its dry run."""

from imagenet18.cli.options import Detach, DryRun, Json, Requests, Yes, with_options
from imagenet18.declarations import Scope
from imagenet18.errors import UsageError
from imagenet18.json_output import print_json
from imagenet18.plan.options import Options
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import plan_offline
from imagenet18.text import warn
from imagenet18.views.plan import plan_document, print_dry_run


@with_options(Scope.LAUNCH)
def launch(
    options: Options,
    dry_run: DryRun = False,
    requests: Requests = False,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Get a fleet, train on it, and bring the model home.

    Flags after -- go to the trainer, such as --arch, --pretrained and --optimizer.
    `imagenet18 launch -- --help` lists them. With --script, they go to the script.

    \b
    Example: imagenet18 launch --provider local --machines 2 --data demo
    """
    if is_dry_run(dry_run, requests):
        return show_dry_run(options, requests, json)
    from imagenet18.cli.terminal import launch_run, raise_unless_well, show_outcome

    run = launch_run(options, yes, detach)
    show_outcome(run, json)
    return raise_unless_well(run)


def is_dry_run(dry_run: bool, requests: bool) -> bool:
    if requests and not dry_run:
        raise UsageError("--requests is a part of the dry run", "add --dry-run")
    return dry_run


def show_dry_run(options: Options, requests: bool, json: bool) -> None:
    provider, plan = plan_offline(options, Planner(options))
    submission = provider.dry_run(plan)
    if json:
        for warning in plan.warnings:
            warn(f"Warning: {warning}")
        print_json(plan_document(plan) | submission)
    else:
        print_dry_run(plan, submission, requests)
