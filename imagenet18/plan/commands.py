"""Each node's command. A dry run prints, and a launch runs, what `node_commands` returns."""

import shlex
from dataclasses import dataclass
from string import Template

from imagenet18.plan.fleet import NodeFacts
from imagenet18.plan.plan import Plan
from imagenet18.recipe.rings import STRIPING_ENV, nccl_rings

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class NodeCommand:
    rank: int
    env: dict[str, str]
    argv: list[str]

    @property
    def command(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join(self.argv)])

    def script(self, folder: str) -> str:
        """The command as a file that replays it from anywhere."""
        return f"#!/bin/sh\ncd {shlex.quote(folder)} || exit\nexec env {self.command}\n"


def master_address(plan: Plan) -> str:
    alone = plan.fleet.machines == 1
    return plan.options.master_addr or ("127.0.0.1" if alone else plan.fleet.nodes[0].address)


def node_commands(plan: Plan, port: int = DEFAULT_PORT) -> list[NodeCommand]:
    fleet = plan.fleet
    shared_env = _nccl_env(plan)
    if plan.settings.compile:
        shared_env["TORCHINDUCTOR_CACHE_DIR"] = fleet.compile_cache
    trainer = [_past_the_launcher(argument) for argument in plan.trainer_argv]
    commands = []
    for rank, node in enumerate(fleet.nodes):
        legacy = plan.options.launcher == "launch" and node.has_launch_module
        argv = [
            node.python,
            "-m",
            *(["torch.distributed.launch", "--use-env"] if legacy else ["torch.distributed.run"]),
            f"--nproc_per_node={fleet.gpus_per_machine}",
            f"--nnodes={fleet.machines}",
            f"--node_rank={rank}",
            f"--master_addr={master_address(plan)}",
            f"--master_port={port}",
            "-m",
            "training",
            *trainer,
        ]
        commands.append(NodeCommand(rank, shared_env | _interface_env(node) | node.env, argv))
    return commands


def _nccl_env(plan: Plan) -> dict[str, str]:
    fleet = plan.fleet
    env = {"NCCL_DEBUG": "VERSION"}
    if plan.options.rings == "none" or fleet.machines == 1:
        return env
    rings = nccl_rings(fleet.machines, fleet.gpus_per_machine)
    striping = STRIPING_ENV if plan.settings.striped else {}
    return {"NCCL_RINGS": rings, "NCCL_SINGLE_RING_THRESHOLD": "10"} | striping | env


def _interface_env(node: NodeFacts) -> dict[str, str]:
    """Left to themselves, NCCL may pick a container's bridge and gloo the loopback."""
    name = node.interface
    return {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name} if name else {}


def _past_the_launcher(argument: str) -> str:
    """torch's launcher expands `$$` and `$local_rank` in its workers' arguments."""
    expanded = Template(argument).safe_substitute(local_rank="")
    return argument if expanded == argument else argument.replace("$", "$$")
