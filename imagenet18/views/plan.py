"""Shows a plan with its checks and its forecast, and for a dry run, all that would be sent."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from imagenet18.formats.job import INITIAL_WEIGHTS, MASTER_PLACEHOLDER, Command
from imagenet18.plan.fleet import Finding
from imagenet18.plan.forecast import Forecast
from imagenet18.plan.plan import Plan, master_address, node_commands
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES
from imagenet18.text import amount, duration, plural, print_table, say, say_wrapped, shell_command
from imagenet18.views.schedule import print_phases

_FUNCTION = "start_node"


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
        "evidence": plan.evidence and plan.evidence.kind,
        "data": workload.data and workload.data.path,
        "code": workload.code
        and {"summary": workload.code.summary, "bytes": len(workload.code.archive)},
        "weights": workload.weights and workload.weights.summary,
        "secrets": plan.options.secret,
        "steps": launch_steps(plan),
        "train_images": fleet.train_images,
        "notes": _of_every_choice(plan, lambda each: (*each.notes, *each.warnings)),
        "warnings": _of_every_choice(plan, lambda each: each.warnings),
        "requests": [],
        "nodes": [
            node._asdict() | {"command": shell_command(node.env, node.argv)}
            for node in node_commands(plan)
        ],
    }


def print_summary(plan: Plan) -> None:
    """Prints the plan. The fleet, its price, its limit and any warning come last."""
    if training := plan.training:
        print_phases(training.epochs, plan.fleet.train_images, training.settings.no_crop)
        say()
    if plan.fallbacks:
        _print_choices(plan)
    notes = _of_every_choice(plan, lambda each: each.notes)
    for note in notes:
        say_wrapped(note, "Note: ")
    if notes:
        say()
    for label, text in (_workload_lines(plan) | _fleet_lines(plan)).items():
        if text:
            say_wrapped(text, f"{label:<10}")
    say()
    for warning in _of_every_choice(plan, lambda each: each.warnings):
        say_wrapped(warning, "Warning: ")


def _workload_lines(plan: Plan) -> dict[str, str | None]:
    options, workload, training = plan.options, plan.workload, plan.training
    data = options.data or (workload.data.path if workload.data else None)
    lines = {
        "Run": f"{plan.run}, attempt {plan.attempt}" if plan.attempt > 1 else plan.run,
        "Script": shell_command({}, workload.argv) if workload.script else None,
        "Code": workload.code.summary if workload.code else None,
        "Weights": workload.weights.summary if workload.weights else None,
        "Packages": ", ".join(options.pip),
        "Secrets": ", ".join(options.secret),
        "Data": data,
    }
    if training:
        settings, epochs = training.settings, plural(len(training.epochs), "epoch")
        precision = "" if settings.precision == "auto" else f" in {settings.precision}"
        lines["Schedule"] = f"{training.schedule.name}: {epochs} of {settings.arch}{precision}"
        if not (settings.bench or settings.evaluate):
            lines["Evidence"] = str(plan.evidence or "")
        if plan.fleet.data_size or plan.forecast:
            lines["Data"] = describe_data(plan)
    return lines


def _fleet_lines(plan: Plan) -> dict[str, str | None]:
    lines: dict[str, str | None] = {"Fleet": plan.fleet.summary, **plan.fleet.details}
    if (forecast := plan.forecast) and not (plan.training and plan.training.settings.bench):
        goal = "to the target" if forecast.seconds_to_target else "in all"
        expected = headline(forecast, forecast.expected_seconds)
        lines["Estimate"] = f"{expected} {goal},\n{forecast.basis.text}"
    budget = plan.budget
    if budget and budget.per_job:
        times = plural(plan.options.max_restarts, "time")
        again = f"; it then continues, up to {times}" if plan.options.max_restarts else ""
        lines["Limit"] = f"{duration(budget.seconds)} for the job ({budget.reason}){again}"
    elif budget:
        most = f", having cost at most ${budget.usd:,.2f}" if budget.usd else ""
        what = "the machines end" if plan.fleet.billing else "it is stopped"
        lines["Limit"] = f"{what} after {duration(budget.seconds)} ({budget.reason}){most}"
    return lines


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


def _of_every_choice(plan: Plan, remarks: Callable[[Plan], tuple[str, ...]]) -> list[str]:
    """Lists the plan's remarks, and then those that hold only for another type of machine."""
    own = remarks(plan)
    return [
        *own,
        *(f"On {p.fleet.key}: {n}" for p in plan.fallbacks for n in remarks(p) if n not in own),
    ]


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        say_wrapped(f"{finding.check}: {finding.detail}", f"{finding.level:<9}")
        if finding.fix:
            say_wrapped(finding.fix, f"{'':<9}Fix: ")


def launch_steps(plan: Plan) -> list[str]:
    fleet, workload = plan.fleet, plan.workload
    nodes = fleet.destination
    uploads = [f"upload one archive to {nodes}: imagenet18/, training/, schedules/, setup_scripts/"]
    if workload.code:
        uploads.append(f"upload your code to {nodes}'s code/")
    if workload.weights:
        uploads.append(f"send the weights to node 0, as {INITIAL_WEIGHTS}")
    if plan.data_source:
        how = "packed, the first phase's images first" if plan.training else "as it is"
        uploads.append(f"copy {plan.data_source} to {nodes}, {how}")
    steps = [*fleet.setup, *uploads, *fleet.submission]
    if workload.data and workload.data.unpacked:
        place = workload.data.unpacked
        steps.append(f"read {place} in place; or if it needs packing, pack it in the job")
    also = ", its GPUs and every phase's data" if plan.training else ""
    return [
        *steps,
        f"check each node's packages{also}",
        "start an agent on each node, which saves its command as task-<i>.cmd and runs it",
    ]


def print_dry_run(plan: Plan, submission: dict[str, Any], with_requests: bool) -> None:
    requests = submission.get("requests", [])
    shown = requests if with_requests else []
    for request in shown:
        say(f"# {request['operation']}")
        for name, value in request["parameters"].items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            say(f"  {name}: {text}")
        say()
    if script := submission.get("script"):
        say(f"# The job's script\n{script}")
    for manifest in submission.get("manifests", []):
        say(f"---\n{as_yaml(_without_binary_data(manifest))}\n")
    _print_commands(plan)
    say("A launch would:")
    for number, step in enumerate(launch_steps(plan), 1):
        say_wrapped(step, f"  {number}. ")
    if requests and not with_requests:
        say("--requests prints what it would ask of AWS.")
    say()
    print_summary(plan)
    say("This was a dry run: nothing was started or written.")


def shell_function(commands: list[Command]) -> tuple[str, list[str]]:
    """Returns a shell function that holds what the commands share, and each node's call of it."""
    first = commands[0]
    shared = {n: v for n, v in first.env.items() if all(c.env.get(n) == v for c in commands)}
    differing = [
        at for at, word in enumerate(first.argv) if any(c.argv[at] != word for c in commands)
    ]
    words = [
        f'"${{{differing.index(at) + 1}}}"' if at in differing else shlex.quote(word)
        for at, word in enumerate(first.argv)
    ]
    lines = [*(f"{name}={shlex.quote(value)}" for name, value in shared.items()), " ".join(words)]
    calls = [
        shell_command(
            {name: value for name, value in command.env.items() if name not in shared},
            [_FUNCTION, *(command.argv[at] for at in differing)],
        )
        for command in commands
    ]
    return f"{_FUNCTION}() {{\n  " + " \\\n  ".join(lines) + "\n}", calls


def _print_commands(plan: Plan) -> None:
    """The comments have no apostrophe, which zsh would take for a quote if they were pasted."""
    commands = node_commands(plan)
    if len(commands) == 1:
        say(f"# The command of node 0\n{shell_command(commands[0].env, commands[0].argv)}\n")
    else:
        function, calls = shell_function(commands)
        say(f"# Paste this shared part on every node.\n{function}\n")
        say("\n".join(["# Then run one of these on each node.", *calls, ""]))
    if master_address(plan) == MASTER_PLACEHOLDER:
        say(f"{MASTER_PLACEHOLDER} will be node 0's address; --master-addr fills it in.")
    for remark in plan.fleet.left_out:
        say(remark)
    if DATA_PLACEHOLDER in plan.workload.argv:
        say(f"{DATA_PLACEHOLDER} stands for the dataset; a launch needs --data.")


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


def estimate_document(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    def span(seconds: float) -> dict[str, Any]:
        low, high = seconds * forecast.fastest, seconds * forecast.slowest
        ranges = {
            "seconds_range": [low, high],
            "usd_range": [forecast.usd(low), forecast.usd(high)],
        }
        return {"seconds": seconds, "usd": forecast.usd(seconds), **ranges}

    target = forecast.seconds_to_target
    extended = forecast.seconds_with_extensions
    return {
        "instance_type": plan.fleet.hardware and plan.fleet.hardware.name,
        "machines": plan.fleet.machines,
        "schedule": _schedule(plan),
        "hourly_usd": forecast.hourly_usd,
        "priced": plan.fleet.billing and plan.fleet.billing.source,
        "basis": forecast.basis.text,
        "evidence": plan.evidence and plan.evidence.kind,
        "evidence_detail": plan.evidence and plan.evidence.text,
        "train_images": plan.fleet.train_images or IMAGENET_TRAIN_IMAGES,
        "assumes_imagenet": not plan.fleet.data_size,
        "warnings": plan.warnings,
        **span(forecast.expected_seconds),
        "to_target": span(target) if target else None,
        "whole_schedule": span(forecast.seconds),
        "with_extensions": span(extended) if forecast.extension_seconds else None,
        "parts": [
            {"part": name, "seconds": s, "usd": forecast.usd(s)} for name, s in forecast.parts
        ],
        "epochs": [{"epoch": number, "seconds": s} for number, s in forecast.epochs.items()],
    }


def headline(forecast: Forecast, seconds: float) -> str:
    low, high = seconds * forecast.fastest, seconds * forecast.slowest
    times = f"{duration(seconds)} ({duration(low)} to {duration(high)})"
    if not forecast.hourly_usd:
        return times
    return f"{times}, {_usd(forecast, seconds)} ({_usd(forecast, low)} to {_usd(forecast, high)})"


def print_estimate(plan: Plan, forecast: Forecast) -> None:
    rows = [(name, duration(s), _usd(forecast, s)) for name, s in forecast.parts]
    print_table(["part", ">time", ">cost"], rows, skip_empty=True)
    say()
    target = forecast.seconds_to_target
    lines = {
        "Fleet": plan.fleet.summary,
        "Price": plan.fleet.details.get("Price"),
        "Data": describe_data(plan),
        "Schedule": _schedule(plan),
        "Evidence": str(plan.evidence or ""),
        "To the target": headline(forecast, target) if target else None,
        "Whole schedule": headline(forecast, forecast.seconds),
    }
    if forecast.extension_seconds:
        lines["If it misses"] = f"up to {headline(forecast, forecast.seconds_with_extensions)}"
    for label, text in lines.items():
        if text:
            say_wrapped(text, f"{label:<16}")
    say()
    say_wrapped(f"This is an estimate, {forecast.basis.text}.")
    if (billing := plan.fleet.billing) and billing.timed_fleets:
        say(f"Boot and teardown are as timed on {plural(billing.timed_fleets, 'fleet')} of yours.")
    elif billing:
        say("Boot, data and teardown are assumed, until you have run this type.")
    for warning in plan.warnings:
        say_wrapped(warning, "Warning: ")


def describe_data(plan: Plan) -> str:
    """Names the dataset and its size, or says that ImageNet's size is assumed."""
    name = plan.options.data or plan.fleet.default_data or DATA_PLACEHOLDER
    if not (size := plan.fleet.data_size):
        return f"{name}, assumed to be ImageNet's size: {IMAGENET_TRAIN_IMAGES:,} training images"
    classes = f" in {size.classes:,} classes" if size.classes else ""
    return f"{name}: {size.train_images:,} training images{classes}"


def _schedule(plan: Plan) -> str | None:
    return plan.training.schedule.name if plan.training else None


def _usd(forecast: Forecast, seconds: float) -> str:
    return dollars(forecast.usd(seconds))


def dollars(usd: float | None) -> str:
    return "-" if usd is None else f"${usd:,.{2 if usd < 10 else 0}f}"
