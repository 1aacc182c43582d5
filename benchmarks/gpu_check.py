"""What `scripts/gpu-check` runs: tests, a launch, `bench step` and a checkpoint, on one GPU."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.common import ROOT, table

MODULES = (
    *("torch", "torchvision", "PIL", "cv2", "simplejpeg", "yaml", "bs4", "pydantic", "typer"),
    *("rich", "pytest", "hypothesis"),
)
MODES = {
    "Eager": ["--no-cuda-graphs"],
    "Graphed": ["--cuda-graphs"],
    "Compiled and graphed": ["--cuda-graphs", "--compile"],
}
TINY_PHASES = [{"ep": 0, "sz": 24, "bs": 8}, {"ep": [0, 1], "lr": 0.01}]
FULL_BATCH_GIGABYTES = 40
DDP_TEST = "test_one_rank_with_each_hook"


class CheckError(Exception):
    pass


class GpuCheck:
    def __init__(self, scratch, seconds):
        import torch

        from imagenet18.recipe.catalog import load_schedule
        from imagenet18.recipe.parser import parse_schedule
        from training.devices import choose_device

        self.deadline = time.monotonic() + seconds
        self.scratch = scratch
        self.device = choose_device(None, 0)
        self.on_gpu = self.device.is_gpu
        self.precision = "fp16" if self.on_gpu else "fp32"
        # `fast` on one GPU: its batch for each GPU, and not its global batch.
        fast = load_schedule("fast")
        written = {"trainer": fast.trainer, "phases": fast.written["phases"]}
        if self.on_gpu:
            gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9
            written["phases"] = fit_batches(written["phases"], gigabytes)
        else:
            written = {"trainer": {"arch": "resnet10t"}, "phases": TINY_PHASES}
        self.schedule_file = scratch / "schedule.json"
        self.schedule_file.write_text(json.dumps(written))
        self.schedule = parse_schedule(json.dumps(written), "gpu-check")
        self.arch = self.schedule.trainer["arch"]
        self.speeds = {}
        self.env = os.environ | {
            "IMAGENET18_HOME": str(scratch / "state"),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "compile-cache"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def python(self, *arguments, stdin="", seconds=None):
        argv = [sys.executable, "-m", *map(str, arguments)]
        seconds = seconds or max(1, self.deadline - time.monotonic())
        options = {"cwd": ROOT, "env": self.env, "capture_output": True, "text": True}
        try:
            done = subprocess.run(argv, input=stdin, timeout=seconds, **options)
        except subprocess.TimeoutExpired:
            raise CheckError("out of time; allow more with --minutes") from None
        if done.returncode:
            print(done.stdout[-6000:], done.stderr[-6000:], file=sys.stderr)
            raise CheckError(f"`{arguments[0]}` exited with status {done.returncode}")
        return done.stdout

    def imagenet18(self, *arguments, flags=()):
        trainer = ["--", *flags] if flags else []
        return json.loads(self.python("imagenet18", *arguments, "--json", *trainer))

    def pytest(self, *selection):
        # Only these files, since the others need packages that a GPU machine may lack.
        files = [p for p in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in p.read_text()]
        printed = self.python("pytest", "-q", "-p", "no:cacheprovider", *selection, *sorted(files))
        counts = ", ".join(re.findall(r"\d+ (?:passed|skipped)", printed.splitlines()[-1]))
        if self.on_gpu and "skipped" in counts:
            raise CheckError(counts)
        return counts

    def gpu_tests(self):
        return self.pytest("-m", "gpu", "-k", f"not {DDP_TEST}")

    def ddp(self):
        return self.pytest("-m", "gpu" if self.on_gpu else "not gpu", "-k", DDP_TEST)

    def launch(self):
        fleet = ["--provider", "local", "--gpus-per-machine", 1, "--data", "demo", "--detach"]
        flags = ["--arch", "resnet10t", "--short-epoch", "--cuda-graphs", "--val-every", 100]
        epochs = 40 if self.on_gpu else 5
        run = self.imagenet18("launch", *fleet, "--epochs", epochs, flags=flags)["run"]
        while (status := self.imagenet18("status", run))["step"] is None:
            if status["error"]:
                raise CheckError(status["error"])
            time.sleep(1)
        stopped = self.imagenet18("stop", run)
        resumed = self.imagenet18("resume", run)
        if (stopped["state"], resumed["state"]) != ("stopped", "succeeded") or resumed["top1"] < 30:
            raise CheckError(f"{stopped['state']}, {resumed['state']}, top-1 {resumed['top1']}")
        return f"stopped in epoch {stopped['epoch']}, and resumed to top-1 {resumed['top1']:.1f}%"

    def precompile(self, phase):
        arguments = {
            "arch": self.arch,
            "classes": 1000,
            "blurpool": False,
            "precision": self.precision,
            "device": self.device.target.type,
            "shapes": [[phase.batch, phase.size]],
        }
        self.python("training.tools", "precompile", stdin=json.dumps(arguments))
        return "done"

    def bench(self, mode):
        fleet = ["--provider", "local", "--gpus-per-machine", 1, "--schedule", self.schedule_file]
        found = self.imagenet18("bench", "step", *fleet, flags=["--short-epoch", *MODES[mode]])
        if found["device"] != self.device.name:
            raise CheckError(f"it ran on the {found['device']}")
        self.speeds[mode] = found["phases"]
        if unused := [graph["size"] for graph in found["graphs"] if not graph["graph_seconds"]]:
            raise CheckError(f"the graph failed its check at {unused} px")
        slower = [graph["size"] for graph in found["graphs"] if not graph["used"]]
        note = f"; the graph was slower, and not used, at {slower} px" if slower else ""
        return f"{self.overall_ratio(found['phases']):.2f} times the plain loop{note}"

    def overall_ratio(self, phases):
        """Compares the times for the whole schedule, in which phases have unequal epochs."""
        starts = [*(phase.start for phase in self.schedule.data), self.schedule.epochs]
        ours, plain = (
            sum((starts[n + 1] - starts[n]) / phase[key] for n, phase in enumerate(phases))
            for key in ("images_per_second", "plain_images_per_second")
        )
        return plain / ours

    def checkpoint(self):
        from imagenet18.recipe.settings import TrainConfig
        from training.checkpoint.checkpointer import Checkpointer, TrainState
        from training.data.batches import EvalConfig
        from training.distributed.world import World
        from training.engine.engine import Engine
        from training.models import build_model

        world = World(self.device)
        engine = Engine(build_model(self.arch, 1000), TrainConfig(precision=self.precision), world)
        checkpointer = Checkpointer(engine, world, {"optimizer": "sgd"}, self.scratch, self.scratch)
        for _ in range(2):  # the first also pins the buffer
            began = time.perf_counter()
            checkpointer.save(TrainState(), EvalConfig(224, 255, False, 1), ["last.pt"])
            self.device.synchronize()
            stall = time.perf_counter() - began
            checkpointer.finish()
        return f"{stall:.3f} s; on disk after {time.perf_counter() - began:.2f} s"

    def run(self):
        """Returns each check's outcome. What is timed runs alone, after the rest."""
        with ThreadPoolExecutor(8) as pool:
            started = {
                "The `gpu` tests": pool.submit(attempt, self.gpu_tests),
                f"DDP over {self.device.backend}, one rank, each hook": pool.submit(
                    attempt, self.ddp
                ),
                "A launch, a stop and a resume": pool.submit(attempt, self.launch),
            }
            for phase in self.schedule.data:
                started[f"Compiling {phase.size} px"] = pool.submit(attempt, self.precompile, phase)
        outcomes = {name: future.result() for name, future in started.items()}
        outcomes["A checkpoint's stall"] = attempt(self.checkpoint)
        return outcomes | {f"`bench step`, {m.lower()}": attempt(self.bench, m) for m in MODES}

    def report(self, outcomes):
        import torch

        where = self.device.name if self.on_gpu else "a CPU, as a tiny version"
        lines = [f"`scripts/gpu-check` on {where}: torch {torch.__version__}, {self.arch}, "]
        lines[0] += f"{self.precision}.\n"
        lines += table(["Check", "Outcome"], outcomes.items())
        rows = [
            [phases[0]["size"], phases[0]["batch"], *map(speed_cell, phases)]
            for phases in zip(*self.speeds.values(), strict=True)
        ]
        lines += ["", "Images a second, and as a multiple of the channels-last plain loop's:", ""]
        return "\n".join([*lines, *table(["px", "Batch", *self.speeds], rows), ""])


def fit_batches(phases, gigabytes):
    """Shrinks the batches for a GPU too small to hold a graph and an eager pass side by side."""
    share = min(1, gigabytes / FULL_BATCH_GIGABYTES)
    return [p | {"bs": max(8, int(p["bs"] * share) // 8 * 8)} if "bs" in p else p for p in phases]


def attempt(check, *arguments):
    try:
        outcome = check(*arguments)
    except Exception as error:  # the other checks' figures are still wanted
        outcome = f"FAILED: {(str(error) or repr(error)).splitlines()[0]}"
    print(f"{check.__name__}: {outcome}", file=sys.stderr, flush=True)
    return outcome


def speed_cell(phase):
    speed = phase["images_per_second"]
    return f"{speed:,.0f} ({speed / phase['plain_images_per_second']:.2f})"


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", "-o", type=Path, help="also write the table to this file")
    parser.add_argument("--minutes", type=float, default=8.5, help="fail what is not done by then")
    given = parser.parse_args()
    if missing := [name for name in MODULES if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `scripts/setup dev` first.")
    with tempfile.TemporaryDirectory() as scratch:
        check = GpuCheck(Path(scratch), 60 * given.minutes)
        try:
            outcomes = check.run()
        finally:  # a run outlives the command that started it
            for run in Path(scratch).glob("state/runs/*"):
                with suppress(CheckError):
                    check.python("imagenet18", "down", run.name, "--yes", seconds=20)
    print(report := check.report(outcomes))
    if given.out:
        given.out.write_text(report)
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
