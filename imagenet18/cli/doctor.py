from dataclasses import asdict
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_options
from imagenet18.declarations import Scope
from imagenet18.errors import UsageError
from imagenet18.json_output import error_keys, print_json
from imagenet18.plan.options import Options
from imagenet18.providers import IMPLIED_BY, provider_like
from imagenet18.runs.doctor import diagnose
from imagenet18.text import say, warn
from imagenet18.views.dry_run import as_yaml
from imagenet18.views.plan import print_findings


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
        print_json(document) if json else say(as_yaml(document))
        return
    findings = diagnose(options)
    failures = [finding for finding in findings if finding.level == "failure"]
    if json:
        cause = error_keys(UsageError(failures[0].detail, failures[0].fix)) if failures else {}
        print_json({"ok": not failures, "checks": list(map(asdict, findings)), **cause})
    else:
        print_findings(findings)
    if failures:
        raise UsageError(f"{len(failures)} of the {len(findings)} checks failed")
