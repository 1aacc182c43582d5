"""Shows a dry run: what would be sent and run, and then the plan."""

import json
import shlex
from typing import Any

from imagenet18.formats.job import MASTER_PLACEHOLDER, Command
from imagenet18.plan.commands import master_address, node_commands
from imagenet18.plan.plan import Plan
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.text import amount, say, say_wrapped, shell_command
from imagenet18.views.plan import launch_steps, print_summary

_FUNCTION = "start_node"


def print_dry_run(plan: Plan, submission: dict[str, Any], with_requests: bool) -> None:
    requests = submission.get("requests", [])
    for request in requests if with_requests else []:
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
    if len(commands := node_commands(plan)) == 1:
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
