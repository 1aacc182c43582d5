"""Shows a plan and its checks, as text and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from imagenet18.formats.job import INITIAL_WEIGHTS, MASTER_PLACEHOLDER
from imagenet18.plan.commands import master_address, node_commands
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.text import amount, duration, plural, print_table, say, shell_command
from imagenet18.views.estimate import estimate_document, headline
from imagenet18.views.schedule import print_phases


def plan_document(plan: Plan) -> dict[str, Any]:
    fleet, workload = plan.fleet, plan.workload
    return {
        "run": plan.run,
        "provider": plan.options.provider,
        "machines": fleet.machines,
        "gpus_per_machine": fleet.gpus_per_machine,
        "instance_type": fleet.hardware and fleet.hardware.name,
        "hourly_usd": fleet.billing and fleet.billing.hourly_usd,
        "limit": asdict(plan.budget) if plan.budget else None,
        "instance_types": [
            {
                "instance_type": each.fleet.hardware.name,
                "hourly_usd": each.fleet.billing.hourly_usd,
                "limit": each.budget and asdict(each.budget),
            }
            for each in plan.choices
            if each.fleet.hardware and each.fleet.billing
        ],
        "estimate": estimate_document(plan, plan.forecast) if plan.forecast else None,
        "schedule": plan.training and plan.training.schedule.name,
        "data": workload.data and workload.data.path,
        "code": workload.code
        and {"summary": workload.code.summary, "bytes": len(workload.code.archive)},
        "weights": workload.weights and workload.weights.summary,
        "secrets": plan.options.secret,
        "steps": _steps(plan),
        "notes": _notes(plan),
        "requests": [],
        "nodes": [
            node._asdict() | {"command": shell_command(node.env, node.argv)}
            for node in node_commands(plan)
        ],
    }


def print_summary(plan: Plan) -> None:
    options, workload, training = plan.options, plan.workload, plan.training
    lines = {
        "Run": f"{plan.run}, attempt {plan.attempt}" if plan.attempt > 1 else plan.run,
        "Fleet": plan.fleet.summary,
        "Script": workload.script and shell_command({}, workload.argv),
        "Code": workload.code and workload.code.summary,
        "Weights": workload.weights and workload.weights.summary,
        "Packages": ", ".join(options.pip),
        "Secrets": ", ".join(options.secret),
        "Data": options.data or (workload.data and workload.data.path),
    }
    if training:
        settings, epochs = training.settings, plural(len(training.epochs), "epoch")
        precision = "" if settings.precision == "auto" else f" in {settings.precision}"
        lines["Schedule"] = f"{training.schedule.name}: {epochs} of {settings.arch}{precision}"
    lines |= plan.fleet.details
    if (forecast := plan.forecast) and not (training and training.settings.bench):
        goal = "to the target" if forecast.seconds_to_target else "in all"
        expected = headline(forecast, forecast.expected_seconds)
        lines["Estimate"] = f"{expected} {goal},\n{'':10}{forecast.basis.text}"
    if budget := plan.budget:
        most = f", having cost at most ${budget.usd:,.2f}" if budget.usd else ""
        what = "the machines end" if plan.fleet.billing else "it is stopped"
        lines["Limit"] = f"{what} after {duration(budget.seconds)} ({budget.reason}){most}"
        if plan.fleet.scheduled:
            times = plural(options.max_restarts, "time")
            again = f"; it then continues, up to {times}" if options.max_restarts else ""
            lines["Limit"] = f"{duration(budget.seconds)} for the job ({budget.reason}){again}"
    say("".join(f"{label:<10}{text}\n" for label, text in lines.items() if text))
    if plan.fallbacks:
        _print_choices(plan)
    if training:
        print_phases(training.epochs, plan.fleet.train_images, training.settings.no_crop)
        say()
    for note in _notes(plan):
        say(f"Note: {note}")


def _print_choices(plan: Plan) -> None:
    def usd(amount: float | None) -> str | None:
        return f"${amount:,.2f}" if amount else None

    rows = [
        (
            each.fleet.key,
            each.fleet.world,
            each.fleet.billing and usd(each.fleet.billing.hourly_usd),
            each.forecast and duration(each.forecast.expected_seconds),
            each.budget and duration(each.budget.seconds),
            each.budget and usd(each.budget.usd),
        )
        for each in plan.choices
    ]
    print_table(["type, in order", ">GPUs", ">an hour", ">estimate", ">limit", ">at most"], rows)
    say()


def _notes(plan: Plan) -> list[str]:
    """Lists the plan's notes, and then those that hold only for another type of machine."""
    return [
        *plan.notes,
        *(f"On {p.fleet.key}: {n}" for p in plan.fallbacks for n in p.notes if n not in plan.notes),
    ]


def print_dry_run(plan: Plan, submission: dict[str, Any]) -> None:
    print_summary(plan)
    say("\nSteps")
    for number, step in enumerate(_steps(plan), 1):
        say(f"  {number}. {step}")
    for request in submission.get("requests", []):
        say(f"\n# {request['operation']}")
        for name, value in request["parameters"].items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            say(f"  {name}: {text}")
    if script := submission.get("script"):
        say(f"\n# The job's script\n{script}")
    for manifest in submission.get("manifests", []):
        say(f"---\n{as_yaml(_without_binary_data(manifest))}")
    for node in node_commands(plan):
        say(f"\n# task-{node.rank}.cmd\n{shell_command(node.env, node.argv)}")
    say()
    if master_address(plan) == MASTER_PLACEHOLDER:
        say(f"{MASTER_PLACEHOLDER} will be node 0's address; --master-addr fills it in.")
    if not (plan.fleet.nodes[0].interface or plan.fleet.scheduled):
        say("A launch adds each node's network interface; --interface fills it in.")
    if DATA_PLACEHOLDER in plan.workload.argv:
        say(f"{DATA_PLACEHOLDER} stands for the dataset; a launch needs --data.")
    say("This was a dry run: nothing was started or written.")


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{finding.level:<8} {finding.check}: {finding.detail}")
        if finding.fix:
            say(f"{'':<8} Fix: {finding.fix}")


def as_yaml(document: dict[str, Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

        def ignore_aliases(self, data: Any) -> bool:
            return True

    return yaml.dump(document, Dumper=Dumper, sort_keys=False, width=1000).rstrip("\n")


def _without_binary_data(manifest: dict[str, Any]) -> dict[str, Any]:
    archives = manifest.get("binaryData", {})
    shown = {
        name: f"<{amount(len(text))} of base64, as in --json>" for name, text in archives.items()
    }
    return manifest | {"binaryData": shown} if archives else manifest


def _steps(plan: Plan) -> list[str]:
    how = "packed, the first phase's images first" if plan.training else "as it is"
    data, scheduled = plan.workload.data, plan.fleet.scheduled
    nodes = "the cluster" if scheduled else "each node"
    uploads = [
        f"upload one archive to {nodes}: imagenet18/, training/, schedules/, setup_scripts/",
        *([f"upload your code to {nodes}'s code/"] if plan.workload.code else []),
        *([f"send the weights to node 0, as {INITIAL_WEIGHTS}"] if plan.workload.weights else []),
        *([f"copy {plan.data_source} to {nodes}, {how}"] if plan.data_source else []),
    ]
    unpacked = data.unpacked if data else None
    return [
        *([*uploads, *plan.fleet.setup] if scheduled else [*plan.fleet.setup, *uploads]),
        *(
            [f"read {unpacked} in place; or if it needs packing, pack it in the job"]
            if unpacked
            else []
        ),
        "check each node's packages"
        + (", its GPUs and every phase's data" if plan.training else ""),
        "start an agent on each node, which saves its command as task-<i>.cmd and runs it",
    ]
