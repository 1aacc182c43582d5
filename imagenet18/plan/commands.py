"""Builds each node's command. A dry run prints, and a launch runs, what `node_commands` returns."""

import os
import posixpath
from string import Template
from typing import NamedTuple

from imagenet18.formats import outputs
from imagenet18.formats.job import DEFAULT_PORT, PIP_LINK
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import parse_env
from imagenet18.recipe.rings import STRIPING_ENV, nccl_rings

LOOPBACK = "127.0.0.1"


class NodeCommand(NamedTuple):
    rank: int
    env: dict[str, str]
    argv: list[str]


def master_address(plan: Plan) -> str:
    alone = plan.fleet.machines == 1
    return plan.options.master_addr or (LOOPBACK if alone else plan.fleet.nodes[0].address)


def node_commands(plan: Plan) -> list[NodeCommand]:
    commands = []
    for rank, node in enumerate(plan.fleet.nodes):
        legacy = plan.options.launcher == "launch" and node.has_launch_module
        argv = [
            node.python,
            "-m",
            *(["torch.distributed.launch", "--use-env"] if legacy else ["torch.distributed.run"]),
            f"--nproc_per_node={plan.fleet.gpus_per_machine}",
            f"--nnodes={plan.fleet.machines}",
            f"--node_rank={rank}",
            f"--master_addr={master_address(plan)}",
            f"--master_port={DEFAULT_PORT}",
            # Or the launcher takes a script's --log for an abbreviation of its own flags.
            *(["--"] if plan.workload.script else []),
            *map(_escape_macros, plan.workload.argv),
        ]
        commands.append(NodeCommand(rank, _node_env(plan, rank), argv))
    return commands


def _node_env(plan: Plan, rank: int) -> dict[str, str]:
    fleet, node, workload = plan.fleet, plan.fleet.nodes[rank], plan.workload
    env: dict[str, str] = {}
    if plan.options.rings != "none" and fleet.machines > 1:
        rings = nccl_rings(fleet.machines, fleet.gpus_per_machine)
        env |= {"NCCL_RINGS": rings, "NCCL_SINGLE_RING_THRESHOLD": "10"}
        env |= STRIPING_ENV if plan.training and plan.training.settings.striped else {}
    env["NCCL_DEBUG"] = "WARN"
    if name := node.interface:  # or NCCL may pick a container's bridge, and gloo the loopback
        env |= {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name}
    theirs = parse_env(plan.options.env)
    if not workload.script and fleet.on_gpu and "NCCL_DEBUG" not in theirs:
        env["IMAGENET18_NCCL_LOG"] = "1"  # the trainer may raise the level, to learn the transport
    ours = [
        "setup_scripts/loopback" if master_address(plan) == LOOPBACK and rank == 0 else "",
        workload.env.get("PYTHONPATH", ""),
        PIP_LINK if plan.options.pip else "",
        *node.env.get("PYTHONPATH", "").split(os.pathsep),
    ]
    base = ".." if workload.script else ""  # a script runs one folder down
    paths = [posixpath.join(base, path) for path in ours if path] + [theirs.get("PYTHONPATH", "")]
    env |= node.env | workload.env | theirs
    if workload.script:
        env["IMAGENET18_RESULTS"] = f"../{workload.logdir}/{outputs.folder_name(rank)}"
    return env | ({"PYTHONPATH": os.pathsep.join(filter(None, paths))} if any(paths) else {})


def _escape_macros(argument: str) -> str:
    """Escapes `$$` and `$local_rank`, which torch's launcher expands in its workers' arguments."""
    expanded = Template(argument).safe_substitute(local_rank="")
    return argument if expanded == argument else argument.replace("$", "$$")
