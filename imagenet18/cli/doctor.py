"""`doctor`: checks that a launch could go ahead, and prints the rights that it needs."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_options
from imagenet18.declarations import Scope
from imagenet18.errors import Error, UsageError
from imagenet18.json_output import error_keys, print_json
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import read_secrets
from imagenet18.providers import IMPLIED_BY, provider_like
from imagenet18.providers.base import Launch, Provider
from imagenet18.providers.survey import local_source
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import Check, examine, failures, run_checks
from imagenet18.runs.start import refuse_live_namesake
from imagenet18.text import say, warn
from imagenet18.training_tools import call_tool
from imagenet18.views.plan import as_yaml, print_findings

_MOST_IMAGES_READ = 100_000  # about a minute on a laptop


@with_options(Scope.LAUNCH)
def doctor(
    options: Options,
    iam_policy: Annotated[
        bool, Option("--iam-policy", help="Print the IAM policy that you need on AWS.")
    ] = False,
    rbac_role: Annotated[
        bool, Option("--rbac-role", help="Print the role that you need on Kubernetes.")
    ] = False,
    json: Json = False,
) -> None:
    """Check that a launch with these options could go ahead.

    It runs the launch's own checks, rents nothing, and leaves nothing on the nodes.
    Flags after -- are the trainer's, as in `imagenet18 launch -- --help`.

    \b
    Example: imagenet18 doctor --machines 4 --instance-type p4d.24xlarge --data demo
    """
    if iam_policy:
        print_json(provider_like(IMPLIED_BY["iam_policy"], options).permissions())
        warn("Create it as a managed policy: it is too long for a user's inline one.")
        return
    if rbac_role:
        document = provider_like(IMPLIED_BY["rbac_role"], options).permissions()
        if json:
            print_json(document)
        else:
            say(as_yaml(document))
        return
    findings = diagnose(options)
    failed = failures(findings)
    if json:
        cause = error_keys(UsageError(failed[0].detail, failed[0].fix)) if failed else {}
        print_json({"ok": not failed, "checks": list(map(asdict, findings)), **cause})
    else:
        print_findings(findings)
    if failed:
        raise UsageError(f"{len(failed)} of the {len(findings)} checks failed")


def diagnose(options: Options) -> list[Finding]:
    """Runs every check of a launch: those before it starts, and those while it sets up."""
    provider, plan, findings = examine(options, Planner(options))
    findings += [Finding("plan", "warning", warning) for warning in plan.warnings]
    later: dict[str, Check] = {
        "name": lambda plan, _: refuse_live_namesake(plan),
        "images": _check_images,
        "nodes": lambda plan, _: _try_nodes(provider, plan),
    }
    for name, check in later.items():
        if not failures(findings):
            findings += run_checks({name: check}, plan, renting=False)
    return findings


def _check_images(plan: Plan, warnings: list[Error]) -> str | None:
    """Decodes the images that a launch would pack, or verifies the pack that it would send."""
    data = plan.workload.data
    if not (data and data.survey and (data.survey.fingerprint or plan.fleet.data_cache)):
        return None
    if data.survey.train_images > _MOST_IMAGES_READ:
        count = data.survey.train_images
        problem = f"{count:,} images are too many to read now, and one may be damaged"
        warnings.append(Error(problem, "`imagenet18 data check` reads them all"))
        return None
    source = local_source(plan.fleet, data)
    call_tool("check", path=str(source), warned=True, **plan.options.reading())
    return "all can be read"


def _try_nodes(provider: Provider, plan: Plan) -> str:
    if data := plan.workload.data:
        is_staged = data.source or (data.survey and data.survey.fingerprint)
        # Data that a launch would first pack or send is not on the nodes yet.
        data = data._replace(source=None, unpacked=data.path if is_staged else data.unpacked)
    plan = replace(plan, workload=replace(plan.workload, data=data))
    return provider.try_nodes(Launch(plan, read_secrets(plan.options.secret))).detail
