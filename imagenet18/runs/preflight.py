"""All that comes between the options and the first dollar: checks, data, the plan and consent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import DATA_PLACEHOLDER, Finding
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider
from imagenet18.runs import staging
from imagenet18.runs.model_check import check_model

Planner = Callable[[Provider], Plan]


class User(Protocol):
    def tell(self, text: str) -> None: ...

    def show(self, plan: Plan) -> None: ...

    def confirm(self, question: str) -> None:
        """Raises unless the answer is yes, or was given beforehand."""

    def accepts(self, question: str) -> bool:
        """Only ever True for an answer given now, by a person."""


def examine(options: Options, planner: Planner) -> tuple[Provider, Plan, list[Finding]]:
    """The plan as the checks have refined it, and what they found."""
    provider = get_provider(options)
    plan = planner(provider)
    findings = provider.check(plan)
    if plan.fleet.data == DATA_PLACEHOLDER:
        fix = (
            "give --data with a folder, or with what `imagenet18 data prepare SOURCE "
            "s3://BUCKET/imagenet` made; `--data demo` needs nothing"
        )
        findings = [f for f in findings if f.check != "data"]
        findings.append(Finding("data", "failure", "none was given", fix))
    findings += staging.check_sources(plan) + check_model(plan, renting=bool(plan.budget))
    return provider, plan if _failures(findings) else planner(provider), findings


def clear_for_launch(options: Options, planner: Planner, user: User) -> tuple[Provider, Plan]:
    provider, plan, findings = examine(options, planner)
    for finding in _failures(findings):
        if finding.instead and user.accepts(f"{finding.detail}.\nInstead, {finding.fix}?"):
            return clear_for_launch(replace(options, **finding.instead), planner, user)
    if failures := _failures(findings):
        lines = ["nothing was started, since these checks failed:"]
        for finding in failures:
            lines.append(f"  {finding.check}: {finding.detail}")
            if finding.fix:
                lines.append(f"    Fix: {finding.fix}")
        raise UsageError("\n".join(lines))

    if staged := staging.stage(provider, plan, user.tell, user.confirm):
        return clear_for_launch(replace(options, data=staged), planner, user)
    user.show(plan)
    for finding in findings:
        if finding.level == "warning":
            user.tell(f"Warning: {finding.detail}" + (f"; {finding.fix}" if finding.fix else ""))
    if plan.budget:
        most = f", for at most ${plan.budget.usd:,.2f}" if plan.budget.usd else ""
        user.confirm(f"Rent {plan.fleet.machines} x {options.instance_type}{most}?")
    return provider, plan


def _failures(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]
