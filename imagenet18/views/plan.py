"""A plan, for people and for programs."""

from typing import Any

from imagenet18.plan.commands import NodeCommand, master_address, node_commands
from imagenet18.plan.fleet import DATA_PLACEHOLDER, MASTER_PLACEHOLDER
from imagenet18.plan.plan import Plan
from imagenet18.views.schedule import print_phases
from imagenet18.views.text import say


def plan_document(plan: Plan) -> dict[str, Any]:
    fleet = plan.fleet
    return {
        "run": plan.run,
        "provider": plan.options.provider,
        "machines": fleet.machines,
        "gpus_per_machine": fleet.gpus_per_machine,
        "instance_type": fleet.instance_type,
        "hourly_usd": fleet.hourly_usd,
        "schedule": plan.schedule.name,
        "data": fleet.data,
        "steps": _steps(plan),
        "notes": list(plan.notes),
        "nodes": [_node(command) for command in node_commands(plan)],
    }


def print_summary(plan: Plan) -> None:
    settings, fleet = plan.settings, plan.fleet
    say(f"Run       {plan.run}")
    say(f"Fleet     {fleet.summary}")
    say(f"Data      {plan.options.data or fleet.data}")
    model = f"{settings.arch} in {settings.precision}"
    say(f"Schedule  {plan.schedule.name}: {len(plan.epochs)} epochs of {model}\n")
    print_phases(plan.epochs)
    say()
    for note in plan.notes:
        say(f"Note: {note}")


def print_dry_run(plan: Plan) -> None:
    print_summary(plan)
    say("\nSteps")
    for number, step in enumerate(_steps(plan), 1):
        say(f"  {number}. {step}")
    for node in node_commands(plan):
        say(f"\n# task-{node.rank}.cmd\n{node.command}")
    say()
    if master_address(plan) == MASTER_PLACEHOLDER:
        say(f"{MASTER_PLACEHOLDER} will be node 0's address; --master-addr fills it in.")
    if plan.fleet.data == DATA_PLACEHOLDER:
        say(f"{DATA_PLACEHOLDER} stands for the dataset; a launch needs --data.")
    say("This was a dry run: nothing was started or written.")


def _node(command: NodeCommand) -> dict[str, Any]:
    return {
        "rank": command.rank,
        "env": command.env,
        "argv": command.argv,
        "command": command.command,
    }


def _steps(plan: Plan) -> list[str]:
    return [
        *plan.fleet.setup,
        "upload one archive to each node: imagenet18/, training/, schedules/, setup_scripts/",
        "check each node's packages and every phase's data",
        "start an agent on each node, which saves its command as task-<i>.cmd and runs it",
    ]
