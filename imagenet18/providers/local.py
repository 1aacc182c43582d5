"""Every node on this computer, each in a folder of its own."""

import os
import shutil
import socket
import sys
from pathlib import Path

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.formats.record import Machine
from imagenet18.paths import absolute, home
from imagenet18.plan.fleet import GENERATED_DATA, Finding, Fleet, NodeFacts
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Ledger, Provider, Tell
from imagenet18.remote.local import LocalNode

_LOOPBACK = "127.0.0.1"


class LocalProvider(Provider):
    def describe(self, tuned_machines: int | None, device: str | None) -> Fleet:
        options = self.options
        machines = options.machines or 1
        gpus = [] if device == "cpu" else _visible_gpus()
        each = options.gpus_per_machine or max(1, min(len(gpus) // machines, 8))
        world = machines * each
        on_gpu = world <= len(gpus)
        if device == "cuda" and not on_gpu:
            raise UsageError(f"{world} processes need a GPU each, and there are {len(gpus)} here")

        notes = [] if options.data else ["No --data was given, so this trains on the demo data."]
        if gpus and not on_gpu:
            notes.append(f"{world} processes cannot share {len(gpus)} GPUs, so all use the CPU.")
        env = _shared_env(threads=1 if on_gpu else max(1, _cores() // world))
        nodes = []
        for first in range(0, world, each):
            own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + each])} if on_gpu else {}
            nodes.append(NodeFacts(_python(options), _LOOPBACK, env | own, _loopback_interface()))
        return Fleet(
            summary=f"{machines} x {each} {'GPU' if on_gpu else 'CPU process'}, on this computer",
            nodes=tuple(nodes),
            gpus_per_machine=each,
            on_gpu=on_gpu,
            data=_data(options.data or "demo"),
            setup=("make a folder for each node",),
            compile_cache=os.environ.get("TORCHINDUCTOR_CACHE_DIR")
            or str(home() / "compile-cache"),
            notes=tuple(notes),
            keeps_a_spare=machines > 1,
        )

    def check(self, plan: Plan) -> list[Finding]:
        python = plan.fleet.nodes[0].python
        data = plan.fleet.data
        if not shutil.which(python):
            return [Finding("python", "failure", f"there is no {python}", "check --python")]
        if data not in GENERATED_DATA and not (Path(data).is_dir() or Path(f"{data}-sz").is_dir()):
            fix = "give a dataset's folder, or `demo`; `imagenet18 data prepare` reads archives"
            return [Finding("data", "failure", f"there is no folder {data}", fix)]
        return [Finding("machines", "ok", plan.fleet.summary), Finding("data", "ok", data)]

    def acquire(self, plan: Plan, run: Ledger, tell: Tell) -> list[Machine]:
        workdir = run.folder / "nodes"
        machines = []
        for rank, node in enumerate(plan.fleet.nodes):
            folder = workdir / str(rank)
            paths = map(str, (workdir, folder, folder / plan.settings.logdir))
            machines.append(Machine(rank, "localhost", node.python, *paths))
        return machines

    def connect(self, run: Ledger, machine: Machine) -> LocalNode:
        return LocalNode()


def _data(data: str) -> str:
    if data.startswith("s3://"):
        raise UsageError("the local provider reads data from this computer", "give --data FOLDER")
    return data if data in GENERATED_DATA else absolute(data.removeprefix("node:"))


def _python(options: Options) -> str:
    python = options.python or sys.executable
    return absolute(python) if "/" in python else python


def _shared_env(threads: int) -> dict[str, str]:
    # In a node's folder its own copy of the code comes first. This is for a pasted command.
    paths = filter(None, [str(bundle.ROOT), os.environ.get("PYTHONPATH")])
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        "PYTHONPATH": os.pathsep.join(paths),
    }


def _loopback_interface() -> str:
    return "lo" if any(name == "lo" for _, name in socket.if_nameindex()) else "lo0"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _visible_gpus() -> list[str]:
    listing = LocalNode().run(["nvidia-smi", "-L"], timeout=30).stdout.splitlines()
    count = sum(line.startswith(b"GPU ") for line in listing)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [gpu for gpu in allowed.split(",") if gpu and not gpu.startswith("-")][:count]
