from imagenet18.cli.options import Detach, DryRun, Json, Yes, with_options
from imagenet18.errors import UsageError
from imagenet18.plan.options import Options, Scope
from imagenet18.runs.initial_weights import check_resume
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import plan_offline
from imagenet18.runs.workload_checks import check_code
from imagenet18.text import print_json, warn
from imagenet18.views.plan import plan_document, print_dry_run


@with_options(Scope.LAUNCH)
def launch(
    options: Options,
    dry_run: DryRun = False,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Get a fleet, train on it, and bring the model home.

    Flags after -- go to the trainer, and override the schedule's. With --script they go to it.

    \b
    Example: imagenet18 launch --provider local --machines 2 --data demo
    """
    if dry_run:
        return show_dry_run(options, json)
    from imagenet18.cli.terminal import launch_run, raise_unless_well, show_outcome

    show_outcome(run := launch_run(options, yes, detach), json)
    return raise_unless_well(run)


def show_dry_run(options: Options, json: bool) -> None:
    provider, plan, findings = plan_offline(options, Planner(options))
    for finding in findings + check_code(plan, renting=False) + check_resume(plan, classes=None):
        if finding.level == "failure":
            raise UsageError(finding.detail, finding.fix)
        if finding.level == "warning":
            warn(f"Warning: {finding.detail}")
    if json:
        print_json(plan_document(plan) | provider.dry_run(plan))
    else:
        print_dry_run(plan, provider.dry_run(plan))
