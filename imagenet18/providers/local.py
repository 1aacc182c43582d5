"""Every node on this computer, each in a folder of its own."""

import os
import socket
import sys
from pathlib import Path

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.formats.record import Machine, Record
from imagenet18.plan.fleet import GENERATED_DATA, Fleet, NodeFacts
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.remote.local import LocalNode

_LOOPBACK = "127.0.0.1"


class LocalProvider:
    def describe(self, options: Options, tuned_machines: int | None, device: str | None) -> Fleet:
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
            nodes.append(NodeFacts(_python(options), _LOOPBACK, env | own))
        return Fleet(
            summary=f"{machines} x {each} {'GPU' if on_gpu else 'CPU process'}, on this computer",
            nodes=tuple(nodes),
            gpus_per_machine=each,
            on_gpu=on_gpu,
            data=_data(options.data or "demo"),
            setup=("make a folder for each node",),
            notes=tuple(notes),
        )

    def check(self, plan: Plan) -> None:
        pass  # all that can be wrong here, the survey of the nodes finds

    def acquire(self, plan: Plan, record: Record, folder: Path) -> list[Machine]:
        homes = [folder / "nodes" / str(rank) for rank in range(plan.fleet.machines)]
        return [
            Machine(rank, "localhost", str(home), node.python, str(home / plan.settings.logdir))
            for rank, (home, node) in enumerate(zip(homes, plan.fleet.nodes, strict=True))
        ]

    def connect(self, record: Record, machine: Machine) -> LocalNode:
        return LocalNode()

    def release(self, record: Record) -> None:
        pass  # nothing was borrowed


def absolute(path: str) -> str:
    """A node's folder is not the user's. Links stay, as resized copies stand beside their names."""
    return os.path.normpath(Path(path).expanduser().absolute())


def _data(data: str) -> str:
    if data.startswith("s3://"):
        raise UsageError("the local provider reads data from this computer", "give --data FOLDER")
    return data if data in GENERATED_DATA else absolute(data.removeprefix("node:"))


def _python(options: Options) -> str:
    python = options.python or sys.executable
    return absolute(python) if "/" in python else python


def _shared_env(threads: int) -> dict[str, str]:
    loopback = "lo" if any(name == "lo" for _, name in socket.if_nameindex()) else "lo0"
    # In a node's folder its own copy of the code comes first. This is for a pasted command.
    paths = filter(None, [str(bundle.ROOT), os.environ.get("PYTHONPATH")])
    return {
        "NCCL_SOCKET_IFNAME": loopback,
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(paths),
    }


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _visible_gpus() -> list[str]:
    listing = LocalNode().run(["nvidia-smi", "-L"], timeout=30).stdout.splitlines()
    count = sum(line.startswith(b"GPU ") for line in listing)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [gpu for gpu in allowed.split(",") if gpu and not gpu.startswith("-")][:count]
