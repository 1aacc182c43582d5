"""All that comes before a job is submitted: the checks, the data, the plan and consent."""

from collections.abc import Callable
from dataclasses import replace

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import READING, Options
from imagenet18.plan.plan import Plan
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider, User
from imagenet18.runs.planning import Planner
from imagenet18.runs.workload_checks import check_code, check_data, check_inputs

Examined = tuple[Provider, Plan, list[Finding]]


def examine(options: Options, planner: Planner) -> Examined:
    """Runs the checks. Returns the plan as they have refined it, and what they found."""
    return _for_each_choice(options, lambda choice: _examine(choice, planner))


def plan_offline(options: Options, planner: Planner) -> Examined:
    def plan(choice: Options) -> Examined:
        return (provider := get_provider(choice)), planner.plan(provider), []

    return _for_each_choice(options, plan)


def _for_each_choice(options: Options, look: Callable[[Options], Examined]) -> Examined:
    """Plans on each type of machine. One that cannot work is left out, if another can."""
    provider = get_provider(options)
    if len(choices := provider.choices()) == 1:
        return look(options)
    plans, errors, found = {}, [], dict[str, list[Finding]]()
    for name, choice in choices.items():
        try:
            _, plans[name], found[name] = look(choice)
        except UsageError as error:
            errors.append(error)
            found[name] = [Finding("plan", "failure", error.problem, error.fix)]
    if not plans:
        raise errors[0]
    usable = [name for name in plans if not _failures(found[name])]
    findings = [finding for name in usable or found for finding in found[name]]
    findings += [
        Finding(each.check, "warning", f"{name} is left out: {each.detail}", each.fix)
        for name in (found if usable else [])
        for each in _failures(found[name])
    ]
    first, *rest = (plans[name] for name in usable or plans)
    plan = replace(first, options=options.changed(script=first.options.script), fallbacks=(*rest,))
    return provider, plan, list({(each.check, each.detail): each for each in findings}.values())


def _examine(options: Options, planner: Planner) -> Examined:
    provider = get_provider(options)
    plan = planner.plan(provider)
    findings, resolved = provider.check(plan)
    if missing := check_data(plan):
        findings = [finding for finding in findings if finding.check != "data"] + missing
    else:
        findings += check_inputs(plan)
    findings += check_code(plan, renting=bool(plan.fleet.billing))
    if not _failures(findings):
        plan = planner.plan(provider, resolved)
        if plan.training and not plan.fleet.data_size and (size := provider.measure_data()):
            plan = planner.plan(provider, resolved, size)
    return provider, plan, findings


def with_warnings(plan: Plan, findings: list[Finding]) -> Plan:
    found = (str(finding) for finding in findings if finding.level == "warning")
    return replace(plan, warnings=(*plan.warnings, *found))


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
    user.show(plan := with_warnings(plan, findings))
    if plan.fleet.billing and plan.budget:
        user.confirm(_question(plan))
    return provider, plan


def _question(plan: Plan) -> str:
    caps = [(each.budget.usd if each.budget else 0) or 0 for each in plan.choices]
    most = f", for at most ${max(caps):,.2f}" if all(caps) else ""
    fleet = f"{plan.fleet.machines} x {' or '.join(each.fleet.key for each in plan.choices)}"
    verb = "Use the kept" if getattr(plan.options, "on", None) else "Rent"
    return f"{verb} {fleet}{most}?"


def _failures(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]
