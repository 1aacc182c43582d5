"""Turns a plan into the job that its agents get, and so into each node's command."""

import os
import posixpath

from imagenet18.formats.job import PIP_LINK, Command, Job, NodeSpec, command
from imagenet18.plan.options import seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import parse_env
from imagenet18.recipe.rings import STRIPING_ENV, nccl_rings

LOOPBACK = "127.0.0.1"


def master_address(plan: Plan) -> str:
    alone = plan.fleet.machines == 1
    return plan.options.master_addr or (LOOPBACK if alone else plan.fleet.nodes[0].address)


def job_of(plan: Plan, run_id: str) -> Job:
    """Returns all of the job that is the same on every provider."""
    fleet, options, workload = plan.fleet, plan.options, plan.workload
    nodes = [NodeSpec(node.python, _node_env(plan, n)) for n, node in enumerate(fleet.nodes)]
    return Job(
        run_id=run_id,
        machines=fleet.machines,
        nodes=nodes[:1] if nodes.count(nodes[0]) == len(nodes) else nodes,
        argv=workload.argv,
        launcher="launch" if options.launcher == "launch" else "run",
        processes=fleet.gpus_per_machine,
        on_gpu=fleet.on_gpu,
        script=workload.script,
        results=workload.logdir,
        env=parse_env(options.env),
        secret_names=list(options.secret),
        has_code=bool(workload.code),
        needs_weights=bool(workload.weights),
        files={name: content.decode() for name, content in workload.files.items()},
        packages=list(workload.packages),
        pip=list(options.pip),
        master_addr=master_address(plan),
        first_attempt=plan.attempt,
        max_restarts=options.max_restarts,
        stall_seconds=None if workload.script else seconds_in(options.stall_timeout),
    )


def node_commands(plan: Plan) -> list[Command]:
    job = job_of(plan, "")
    return [command(job, rank, plan.attempt) for rank in range(job.machines)]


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
    return env | ({"PYTHONPATH": os.pathsep.join(filter(None, paths))} if any(paths) else {})
