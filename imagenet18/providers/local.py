"""Runs every node on this computer, each in a folder of its own."""

import os
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

from imagenet18 import bundle
from imagenet18.debug import ignoring
from imagenet18.errors import UsageError
from imagenet18.formats.job import Job
from imagenet18.formats.record import Node, RunRecord
from imagenet18.paths import GENERATED_DATA, absolute, home
from imagenet18.plan.fleet import Finding, Fleet, NodeConfig, Spec, describe_nodes
from imagenet18.plan.plan import LOOPBACK, Plan
from imagenet18.providers.base import Launch, Log, RunContext, User
from imagenet18.providers.data import packs_folder, stage, with_moved_pack
from imagenet18.providers.deploy import relative_results
from imagenet18.providers.nodes import NodeProvider
from imagenet18.remote.connection import LocalConnection
from imagenet18.text import plural


class LocalProvider(NodeProvider):
    poll_seconds = 0.3

    def plan(self, spec: Spec) -> Fleet:
        options = self.options
        machines = options.machines or 1
        gpus = [] if spec.device == "cpu" else _visible_gpus()
        each = options.gpus_per_machine or max(1, min(len(gpus) // machines, 8))
        world = machines * each
        on_gpu = world <= len(gpus)
        if spec.device == "cuda" and not on_gpu:
            raise UsageError(
                f"the run needs {plural(world, 'GPU')}, and this computer has {len(gpus)}"
            )
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        # In a node's folder its own copy of the trainer comes first. Ours is for a pasted command.
        paths = ["" if options.script else str(bundle.ROOT), os.environ.get("PYTHONPATH")]
        threads = os.environ.get("OMP_NUM_THREADS") or str(1 if on_gpu else max(1, cores // world))
        env = {"OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        python = options.python or sys.executable
        python = absolute(python) if "/" in python else python
        interface = "lo" if any(name == "lo" for _, name in socket.if_nameindex()) else "lo0"
        nodes = []
        for first in range(0, world, each):
            own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + each])} if on_gpu else {}
            nodes.append(NodeConfig(python, LOOPBACK, env | own, interface))
        crowded = f"{world} processes cannot share {len(gpus)} GPUs, so all use the CPU."
        return Fleet(
            summary=f"{describe_nodes(machines, each, on_gpu)}, on this computer",
            nodes=tuple(nodes),
            gpus_per_machine=each,
            on_gpu=on_gpu,
            setup=("make a folder for each node",),
            compile_cache=os.environ.get("TORCHINDUCTOR_CACHE_DIR")
            or str(home() / "compile-cache"),
            key="local",
            is_this_computer=True,
            default_data="demo",
            needs_replica=machines > 1,
            shares_cores=not on_gpu,
            notes=(crowded,) if gpus and not on_gpu else (),
        )

    def check(self, plan: Plan) -> tuple[list[Finding], None]:
        findings = [Finding("machines", "ok", plan.fleet.summary)]
        python = plan.fleet.nodes[0].python
        if not shutil.which(python):
            findings = [Finding("python", "failure", f"there is no {python}", "check --python")]
        if data := plan.workload.data and plan.workload.data.path:
            fix = "give a dataset's folder or archive, or `demo`"
            if data in GENERATED_DATA or Path(data).exists() or Path(f"{data}-sz").is_dir():
                findings.append(Finding("data", "ok", data))
            else:
                findings.append(Finding("data", "failure", f"there is no folder {data}", fix))
        return findings, None

    def stage(self, plan: Plan, user: User) -> str | None:
        return stage(plan, user, str(packs_folder()))

    def try_nodes(self, launch: Launch) -> Finding:
        first = _node(home(), 0, launch.plan.fleet.nodes[0].python, launch.plan.workload.logdir)
        return self.try_on(launch, [first], lambda _: LocalConnection())

    def job_for(self, launch: Launch, run: RunContext) -> Job:
        return replace(launch.job(run.record), packages=[])  # this Python has ours, or says so

    def acquire(self, launch: Launch, run: RunContext, log: Log) -> tuple[list[Node], Plan]:
        fleet, logdir = launch.plan.fleet, launch.plan.workload.logdir
        before = launch.previous.nodes if launch.previous else []
        if before and Path(logdir).is_absolute() and before[0].results != logdir:
            raise UsageError(f"{logdir} belongs to the run that this one was copied from")
        nodes = [
            _node(run.folder, n, config.python, logdir) for n, config in enumerate(fleet.nodes)
        ]
        return nodes, launch.plan

    def connect(self, run: RunContext, node: Node) -> LocalConnection:
        return LocalConnection()

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        """Points the nodes at `folder`, which may have been moved or copied since they started."""
        if not record.has_workload:
            ranks = sorted(int(path.name) for path in folder.glob("nodes/[0-9]*/"))
            return replace(
                record, nodes=[_node(folder, n, sys.executable, "results") for n in ranks]
            )
        nodes = []
        for old in record.nodes:
            results = relative_results(old)
            python = old.python if shutil.which(old.python) else sys.executable  # for `down`
            new = _node(folder, old.rank, python, results)
            with ignoring(OSError):
                is_copy = Path(old.folder).exists() and not Path(old.folder).samefile(new.folder)
                if (
                    is_copy and Path(results).is_absolute()
                ):  # the original's --logdir is not its own
                    new = _node(folder, old.rank, python, "results")
            nodes.append(new)
        return with_moved_pack(replace(record, nodes=nodes))


def _node(run_folder: Path, rank: int, python: str, logdir: str) -> Node:
    folder = run_folder / "nodes" / str(rank)
    return Node(rank, "localhost", python, str(folder.parent), str(folder), str(folder / logdir))


def _visible_gpus() -> list[str]:
    listing = LocalConnection().run(["nvidia-smi", "-L"], timeout=30).stdout.splitlines()
    count = sum(line.startswith(b"GPU ") for line in listing)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [gpu for gpu in allowed.split(",") if gpu and not gpu.startswith("-")][:count]
