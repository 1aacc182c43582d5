"""What the remote providers share: asking a node about itself, and laying out its folders."""

import json
import posixpath
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.formats.record import Machine
from imagenet18.plan.fleet import NODE_PACKAGES
from imagenet18.plan.network import Facts
from imagenet18.plan.plan import Plan
from imagenet18.recipe.architectures import TIMM_PREFIX
from imagenet18.remote.node import Node

WHEELS = "wheels"  # in the workdir
_FACTS_SOURCE = Path(__file__).parents[1] / "remote" / "facts.py"
_OLDEST_PYTHON = [3, 11]


def ask_facts(node: Node, python: str, workdir: str, host: str) -> Facts:
    # The servant has already found `python`, so a leading ~ needs no shell here.
    program = ["sh", "-c", 'exec ~/"$0" "$@"', python[2:]] if python[:2] == "~/" else [python]
    result = node.run([*program, "-I", "-", workdir], stdin=_FACTS_SOURCE.read_bytes(), timeout=90)
    if result.status:
        raise UsageError(f"{python} failed on {host}: {result.complaint}", "check --python")
    facts: Facts = json.loads(result.stdout.splitlines()[-1])
    if facts["python"] < _OLDEST_PYTHON:
        version = ".".join(map(str, facts["python"]))
        raise UsageError(f"{python} on {host} is {version}", "give --python, of 3.11 or newer")
    facts["program"] = facts["executable"] if python[:2] == "~/" else python
    return facts


def lay_out(
    plan: Plan, run_id: str, rank: int, host: str, facts: Facts, instance_id: str | None = None
) -> Machine:
    """The rank is in the folder's name, since hosts may share a home."""
    folder = f"{facts['workdir']}/runs/{run_id}/node-{rank}"
    results = posixpath.join(folder, plan.settings.logdir.replace("~/", f"{facts['home']}/", 1))
    return Machine(rank, host, facts["program"], facts["workdir"], folder, results, instance_id)


def packages_command(plan: Plan, machine: Machine, needs_s3: bool) -> list[str]:
    wheels = plan.options.wheelhouse or ""
    if wheels:
        on_node = wheels.startswith("node:")
        wheels = wheels.removeprefix("node:") if on_node else f"{machine.workdir}/{WHEELS}"
    packages = list(NODE_PACKAGES)
    if needs_s3:
        packages.append("boto3=boto3")
    if plan.settings.arch.startswith(TIMM_PREFIX):
        packages.append("timm=timm")
    return ["sh", "setup_scripts/packages.sh", machine.python, machine.workdir, wheels, *packages]
