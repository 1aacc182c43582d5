from imagenet18.cli.options import LAUNCH, Detach, DryRun, Json, Yes, with_options
from imagenet18.errors import UsageError
from imagenet18.plan.options import Options
from imagenet18.providers import get_provider
from imagenet18.runs.model_check import check_model
from imagenet18.runs.planning import anchored, plan_launch
from imagenet18.text import print_json
from imagenet18.views.plan import plan_document, print_dry_run


@with_options(LAUNCH)
def launch(
    options: Options,
    dry_run: DryRun = False,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Get a fleet, train on it, and bring the model home.

    Flags after -- go to the trainer, and override the schedule's.

    \b
    Example: imagenet18 launch --provider local --machines 2 --data demo
    """
    if dry_run:
        show_dry_run(options, json)
        return
    from imagenet18.cli.terminal import launch_run, show_outcome

    show_outcome(launch_run(options, yes, detach), json)


def show_dry_run(options: Options, json: bool) -> None:
    provider = get_provider(anchored(options))
    plan = plan_launch(provider)
    for finding in check_model(plan, renting=False):
        if finding.level == "failure":
            raise UsageError(finding.detail, finding.fix)
    requests = provider.requests(plan)
    if json:
        print_json(plan_document(plan, requests))
    else:
        print_dry_run(plan, requests)
