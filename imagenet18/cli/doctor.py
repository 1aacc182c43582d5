from dataclasses import asdict
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_options
from imagenet18.errors import UsageError
from imagenet18.plan.options import Options, Scope
from imagenet18.providers import providers_with
from imagenet18.providers.base import Cloud, HasRole
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import examine
from imagenet18.text import print_json, say, warn
from imagenet18.views.plan import as_yaml, print_findings


@with_options(Scope.LAUNCH)
def doctor(
    options: Options,
    policy: Annotated[bool, Option("--iam-policy", help="Print the policy that you need.")] = False,
    role: Annotated[bool, Option("--rbac-role", help="Print the Kubernetes role.")] = False,
    json: Json = False,
) -> None:
    """Check that a launch with these options could go ahead. Costs nothing.

    \b
    Example: imagenet18 doctor --machines 4 --instance-type p4d.24xlarge --data demo
    """
    if policy:
        print_json(providers_with(Cloud, options)[0].permissions())
        warn("Create it as a managed policy: it is too long for a user's inline one.")
        return
    if role:
        document = providers_with(HasRole, options)[0].role()
        print_json(document) if json else say(as_yaml(document))
        return
    _, _, findings = examine(options, Planner(options))
    failures = sum(finding.level == "failure" for finding in findings)
    if json:
        print_json({"ok": not failures, "checks": [asdict(finding) for finding in findings]})
    else:
        print_findings(findings)
    if failures:
        raise UsageError(f"{failures} of the {len(findings)} checks failed")
