"""All that comes before a job is submitted: the checks, the data, the plan and consent."""

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import READING, Options
from imagenet18.plan.plan import Plan
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider, User
from imagenet18.runs.planning import Planner
from imagenet18.runs.workload_checks import check_code, check_data, check_inputs


def examine(options: Options, planner: Planner) -> tuple[Provider, Plan, list[Finding]]:
    """Runs the checks. Returns the plan as they have refined it, and what they found."""
    provider = get_provider(options)
    plan = planner.plan(provider)
    findings, resolved = provider.check(plan)
    if missing := check_data(plan):
        findings = [finding for finding in findings if finding.check != "data"] + missing
    else:
        findings += check_inputs(plan)
    findings += check_code(plan, renting=bool(plan.fleet.billing))
    return provider, plan if _failures(findings) else planner.plan(provider, resolved), findings


def clear_for_launch(options: Options, planner: Planner, user: User) -> tuple[Provider, Plan]:
    """Returns a plan that has passed its checks, with its data in place and the user's consent."""
    provider, plan, findings = examine(options, planner)
    for finding in _failures(findings):
        if finding.instead and user.accepts(f"{finding.detail}.\nInstead, {finding.fix}?"):
            return clear_for_launch(options.changed(**finding.instead), planner, user)
    if failures := _failures(findings):
        lines = ["nothing was started, since these checks failed:"]
        for finding in failures:
            lines += [f"  {finding.check}: {finding.detail}"]
            lines += [f"    Fix: {finding.fix}"] if finding.fix else []
        raise UsageError("\n".join(lines))
    if staged := provider.stage(plan, user):
        packed = dict.fromkeys(READING) if plan.training else {}
        return clear_for_launch(options.changed(data=staged, **packed), planner, user)
    user.show(plan)
    for finding in findings:
        if finding.level == "warning":
            user.log(f"Warning: {finding.detail}" + (f"; {finding.fix}" if finding.fix else ""))
    if plan.fleet.billing and plan.budget:
        most = f", for at most ${plan.budget.usd:,.2f}" if plan.budget.usd else ""
        user.confirm(f"Rent {plan.fleet.machines} x {plan.fleet.key}{most}?")
    return provider, plan


def _failures(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]
