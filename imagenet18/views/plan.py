"""A plan and its checks, for people and for programs."""

import json
from dataclasses import asdict
from typing import Any

from imagenet18.plan.commands import NodeCommand, master_address, node_commands
from imagenet18.plan.fleet import DATA_PLACEHOLDER, MASTER_PLACEHOLDER, Finding
from imagenet18.plan.plan import Plan
from imagenet18.text import duration, say
from imagenet18.units import plural
from imagenet18.views.estimate import estimate_document, headline
from imagenet18.views.schedule import print_phases


def plan_document(plan: Plan, requests: list[dict[str, Any]]) -> dict[str, Any]:
    fleet = plan.fleet
    return {
        "run": plan.run,
        "provider": plan.options.provider,
        "machines": fleet.machines,
        "gpus_per_machine": fleet.gpus_per_machine,
        "instance_type": fleet.instance.name if fleet.instance else None,
        "hourly_usd": fleet.hourly_usd,
        "limit": asdict(plan.budget) if plan.budget else None,
        "estimate": estimate_document(plan, plan.forecast) if plan.forecast else None,
        "schedule": plan.schedule.name,
        "data": fleet.data,
        "steps": _steps(plan),
        "notes": list(plan.notes),
        "requests": requests,
        "nodes": [_node(command) for command in node_commands(plan)],
    }


def print_summary(plan: Plan) -> None:
    settings = plan.settings
    fleet = plan.fleet
    forecast = plan.forecast
    budget = plan.budget
    lines = {
        "Run": f"{plan.run}, attempt {plan.attempt}" if plan.attempt > 1 else plan.run,
        "Fleet": fleet.summary,
        "Data": plan.options.data or fleet.data,
        "Schedule": f"{plan.schedule.name}: {plural(len(plan.epochs), 'epoch')} of {settings.arch}"
        + ("" if settings.precision == "auto" else f" in {settings.precision}"),
    } | fleet.details
    if forecast and not settings.bench:
        goal = "to the target" if forecast.seconds_to_target else "in all"
        lines["Estimate"] = (
            f"{headline(forecast, forecast.expected_seconds)} {goal},\n{'':10}{forecast.basis}"
        )
    if budget:
        most = f", having cost at most ${budget.usd:,.2f}" if budget.usd else ""
        lines["Limit"] = (
            f"the machines end after {duration(budget.seconds)} ({budget.reason}){most}"
        )
    for label, text in lines.items():
        say(f"{label:<10}{text}")
    say()
    print_phases(plan.epochs)
    say()
    for note in plan.notes:
        say(f"Note: {note}")


def print_dry_run(plan: Plan, requests: list[dict[str, Any]]) -> None:
    print_summary(plan)
    say("\nSteps")
    for number, step in enumerate(_steps(plan), 1):
        say(f"  {number}. {step}")
    for request in requests:
        say(f"\n# {request['operation']}")
        for name, value in request["parameters"].items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            say(f"  {name}: {text}")
    for node in node_commands(plan):
        say(f"\n# task-{node.rank}.cmd\n{node.command}")
    say()
    if master_address(plan) == MASTER_PLACEHOLDER:
        say(f"{MASTER_PLACEHOLDER} will be node 0's address; --master-addr fills it in.")
    if not plan.fleet.nodes[0].interface:
        say("A launch adds each node's network interface; --interface fills it in.")
    if plan.fleet.data == DATA_PLACEHOLDER:
        say(f"{DATA_PLACEHOLDER} stands for the dataset; a launch needs --data.")
    say("This was a dry run: nothing was started or written.")


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{finding.level:<8} {finding.check}: {finding.detail}")
        if finding.fix:
            say(f"{'':<8} Fix: {finding.fix}")


def _node(command: NodeCommand) -> dict[str, Any]:
    return asdict(command) | {"command": command.command}


def _steps(plan: Plan) -> list[str]:
    source = plan.fleet.data_source
    copying = f"copy {source} to each node, packed, the first phase's images first"
    return [
        *plan.fleet.setup,
        "upload one archive to each node: imagenet18/, training/, schedules/, setup_scripts/",
        *([copying] if source else []),
        "check each node's packages, its GPUs and every phase's data",
        "start an agent on each node, which saves its command as task-<i>.cmd and runs it",
    ]
