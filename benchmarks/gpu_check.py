"""Checks and measures imagenet18 on one GPU. On a CPU it runs a tiny version.

Its steps are `measured`, `correct` and `accurate`, in that order. Each prints Markdown for
docs/benchmarks.md as its results arrive, and fails what is not done in --minutes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from benchmarks import cross
from benchmarks.common import ROOT, packing, table

STEPS = ("measured", "correct", "accurate")
MODULES = (
    *("torch", "torchvision", "PIL", "cv2", "simplejpeg", "yaml", "bs4", "pydantic", "typer"),
    *("rich", "safetensors", "pytest", "xdist", "hypothesis"),
)
TINY_PHASES = [{"ep": 0, "sz": 24, "bs": 8}, {"ep": [0, 1], "lr": 0.01}]
FULL_BATCH_GIGABYTES = 40
PROFILES = {
    "ResNet-50, eager": [],
    "ResNet-50, compiled and graphed": ["--cuda-graphs", "--compile"],
    "ResNet-50, fused and graphed": ["--cuda-graphs"],
    "resnet50h with Muon": ["--cuda-graphs", "--arch", "resnet50h", "--optimizer", "muon"],
}
LOCAL = ("--provider", "local", "--gpus-per-machine", 1)


class CheckError(Exception):
    pass


class GpuCheck:
    def __init__(self, scratch, photos, out):
        import torch

        self.scratch = scratch
        self.photos = photos
        self.out = out
        self.failed = False
        self.deadline = 0
        self.on_gpu = torch.cuda.is_available()
        self.gigabytes = torch.cuda.mem_get_info()[1] / 1e9 if self.on_gpu else 0
        self.device = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        self.env = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "compile-cache")} | os.environ
        self.env.setdefault("TRITON_CACHE_DIR", f"{self.env['TORCHINDUCTOR_CACHE_DIR']}/triton")
        self.env |= {"IMAGENET18_HOME": str(scratch / "state"), "AWS_EC2_METADATA_DISABLED": "true"}
        where = f"one {self.device}" if self.on_gpu else "a CPU, as a tiny version"
        self.write(f"`scripts/gpu-check` on {where}, with torch {torch.__version__}.")

    def measured(self):
        self.attempt("`sprint`'s step", self.bench, "sprint", "--short-epoch")
        if self.on_gpu:
            self.attempt("Compiling `fast`'s shapes side by side", self.precompile)
        self.attempt("`fast`'s step", self.bench, "fast")
        for name, flags in PROFILES.items() if self.on_gpu else []:
            self.attempt(f"Milliseconds a step at 224 px, {name}", self.profile, flags)

    def correct(self):
        with ThreadPoolExecutor() as pool:
            pool.submit(self.attempt, "The main job", self.main_job)
            pool.submit(self.attempt, "The `gpu` tests", self.gpu_tests)

    def accurate(self):
        if not self.photos:
            self.write("- The cross of networks and optimisers is left out: it needs --photos")
            return
        self.attempt("Top-5 of each network with each optimiser", self.cross)

    def bench(self, name, *flags):
        command = ["bench", "step", *LOCAL, "--schedule", self.schedule_file(name)]
        found = self.imagenet18(*command, flags=flags)
        if found["device"] != self.device:
            raise CheckError(f"it ran on the {found['device']}")
        graphs = {graph["size"]: graph for graph in found["graphs"]}
        headings = ["px", "Batch", "Ours", "On JPEGs", "Plain", "Compiled", "Pause"]
        rows = [speed_row(phase, graphs.get(phase["size"])) for phase in found["phases"]]
        self.write("", *table(headings, rows), "")
        if unfused := [size for size, graph in graphs.items() if not graph["fused"]]:
            raise CheckError(f"the fused graph was not used at {unfused} px")
        return f"above, in images a second of {found['arch']}, with ours over each loop's"

    def precompile(self):
        def compile_shape(phase):
            model = {"arch": "resnet50", "classes": 1000, "blurpool": False, "precision": "fp16"}
            place = {"device": "cuda", "split": False, "threads": 1}
            shapes = {"shapes": [[phase["bs"], phase["sz"]]]}
            self.python("training.tools", "precompile", json.dumps(model | place | shapes))

        began = time.monotonic()
        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_shape, [p for p in self.schedule("fast")["phases"] if "bs" in p]))
        return f"{time.monotonic() - began:.0f} s"

    def profile(self, flags):
        (phase,) = (p for p in self.schedule("fast")["phases"] if p.get("sz") == 224)
        found = self.last_json("benchmarks.step_profile", 224, phase["bs"], *flags)
        parts = "; ".join(f"{name.lower()} {ms:.1f}" for name, ms in found["families"].items())
        return f"{found['step']:.1f}, of which {parts}"

    def main_job(self):
        """Launches `fast`, shortened, with a stop and a resume."""
        data = self.pack if self.photos else "demo"
        # A tiny epoch takes a tenth of a second, and the run must still be going when `stop` comes.
        length = ["--epochs", 12, "--lr", 0.2] if self.on_gpu else ["--epochs", 100]
        launch = ["launch", *LOCAL, "--data", data, "--schedule", self.schedule_file("fast")]
        flags = [] if self.on_gpu else ["--short-epoch"]
        run = self.imagenet18(*launch, *length, "--detach", flags=flags)["run"]
        while (status := self.imagenet18("status", run))["step"] is None:
            if status["error"]:
                raise CheckError(status["error"])
            time.sleep(1)
        stopped = self.imagenet18("stop", run)
        resumed = self.imagenet18("resume", run)
        if (stopped["state"], resumed["state"]) != ("stopped", "succeeded"):
            raise CheckError(f"it was {stopped['state']}, and then {resumed['state']}")
        if self.on_gpu and resumed["top1"] < 25:
            raise CheckError(f"it learned too little, with a top-1 of {resumed['top1']:.1f}%")
        return (
            f"stopped in epoch {stopped['epoch']}, and resumed to a top-1 of "
            f"{resumed['top1']:.1f}% and a top-5 of {resumed['top5']:.1f}%"
        )

    def gpu_tests(self):
        # Only these files, since the others need packages that a GPU machine may lack.
        files = sorted(p for p in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in p.read_text())
        options = ["-q", "-p", "no:cacheprovider", "-n", 4 * self.on_gpu, "-m", "gpu"]
        printed = self.python("pytest", *options, *files)
        counts = ", ".join(re.findall(r"\d+ (?:passed|skipped)", printed.splitlines()[-1]))
        if self.on_gpu and "skipped" in counts:
            raise CheckError(counts)
        return counts

    def cross(self):
        def train(data, own_flags, flags):
            tiny = ["--arch", "resnet10t", "--short-epoch", "--epochs", 1, "--batch-size", 2]
            own_flags = [[*own, *map(str, tiny * (not self.on_gpu))] for own in own_flags]
            return self.last_json("benchmarks.side_by_side", data, json.dumps(own_flags), *flags)

        held_out = self.prepare("held-out", cross.HELD_OUT)
        for line in cross.run(train, held_out, self.pack, cross.GPU, len(cross.RUNS)):
            self.write(line)
        return "above"

    def schedule(self, name):
        """Returns a schedule for one GPU: with each GPU's batch, and not the global one."""
        from imagenet18.recipe.catalog import load_schedule

        if not self.on_gpu:
            return {"trainer": {"arch": "resnet10t"}, "phases": TINY_PHASES}
        loaded = load_schedule(name)
        phases = fit_batches(loaded.written["phases"], self.gigabytes)
        return {"trainer": loaded.trainer, "phases": phases}

    def schedule_file(self, name):
        path = self.scratch / f"{name}.json"
        path.write_text(json.dumps(self.schedule(name)))
        return path

    @cached_property
    def folders(self):
        """The folder that holds the photographs' `train`."""
        with tarfile.open(self.photos) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
            archive.extractall(self.scratch / "photos")
        return next((self.scratch / "photos").rglob("train")).parent

    @cached_property
    def pack(self):
        return self.prepare("pack")

    def prepare(self, name, held_out=0):
        self.imagenet18(*packing(self.folders, self.scratch / name, held_out))
        return self.scratch / name

    def attempt(self, name, check, *arguments):
        try:
            outcome = check(*arguments)
        except Exception as error:  # the other checks' figures are still wanted
            outcome = f"FAILED: {(str(error) or repr(error)).splitlines()[0]}"
            self.failed = True
        self.write(f"- {name}: {outcome}")

    def write(self, *lines):
        text = "".join(f"{line}\n" for line in lines)
        print(text, end="", flush=True)
        if self.out:
            with self.out.open("a") as file:
                file.write(text)

    def imagenet18(self, *arguments, flags=()):
        trainer = ["--", *flags] if flags else []
        return json.loads(self.python("imagenet18", *arguments, "--json", *trainer))

    def last_json(self, *arguments):
        return json.loads(self.python(*arguments).splitlines()[-1])

    def python(self, *arguments, seconds=None):
        argv = [sys.executable, "-m", *map(str, arguments)]
        seconds = seconds or max(0.01, self.deadline - time.monotonic())
        options = {"cwd": ROOT, "env": self.env, "capture_output": True, "text": True}
        try:
            done = subprocess.run(argv, timeout=seconds, stdin=subprocess.DEVNULL, **options)
        except subprocess.TimeoutExpired:
            raise CheckError("out of time; allow more with --minutes") from None
        if done.returncode:
            print(done.stdout[-6000:], done.stderr[-6000:], file=sys.stderr)
            raise CheckError(f"`{arguments[0]}` exited with status {done.returncode}")
        return done.stdout

    def end_runs(self):
        """A run outlives the command that started it."""
        for run in self.scratch.glob("state/runs/*"):
            with suppress(CheckError):
                self.python("imagenet18", "down", run.name, "--yes", seconds=20)


def fit_batches(phases, gigabytes):
    """Shrinks the batches for a GPU too small to hold a graph and an eager pass side by side."""
    share = min(1, gigabytes / FULL_BATCH_GIGABYTES)
    return [p | {"bs": max(8, int(p["bs"] * share) // 8 * 8)} if "bs" in p else p for p in phases]


def speed_row(phase, graph):
    ours, on_jpegs = phase["images_per_second"], phase["jpeg_images_per_second"]
    loops = [phase[f"{name}_images_per_second"] for name in ("plain", "compiled")]
    cells = [f"{speed:,.0f} ({ours / speed:.2f})" if speed else "" for speed in loops]
    pause = f"{graph['pause_seconds']:.1f} s" if graph else ""
    return [phase["size"], phase["batch"], f"{ours:,.0f}", f"{on_jpegs:,.0f}", *cells, pause]


def install_wheels(folder, site):
    """Installs them for this check and its children alone, with no network."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"There are no wheels in {folder}.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    if subprocess.run([*pip, "--disable-pip-version-check", "--target", site, *wheels]).returncode:
        sys.exit(f"The wheels in {folder} could not be installed.")
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", str(ROOT))])
    invalidate_caches()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--only", action="append", choices=STEPS, help="may be repeated")
    parser.add_argument("--wheels", type=Path, help="a folder with the packages that are missing")
    parser.add_argument("--photos", type=Path, help="a tar file with train/ and val/ class folders")
    parser.add_argument("--out", "-o", type=Path, help="also write the results to this file")
    parser.add_argument("--minutes", type=float, default=8.5, help="the limit for each step")
    given = parser.parse_args()
    if given.photos and not (given.photos.is_file() and tarfile.is_tarfile(given.photos)):
        parser.error(f"--photos: {given.photos} is not a tar file")
    if "accurate" in (given.only or []) and not given.photos:
        parser.error("--only accurate needs --photos")
    if given.out and (given.out.is_dir() or not given.out.parent.is_dir()):
        parser.error(f"--out: {given.out} is not a file in a folder that exists")
    if not given.minutes > 0:
        parser.error("--minutes must be above 0")
    return given


def main():
    given = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if given.wheels:
            install_wheels(given.wheels, Path(scratch, "site"))
        if missing := ", ".join(name for name in MODULES if not find_spec(name)):
            sys.exit(
                f"{sys.executable} lacks {missing}. Give --wheels, or run `scripts/setup dev`."
            )
        if given.out:
            given.out.write_text("")
        check = GpuCheck(Path(scratch), given.photos, given.out)
        try:
            for step in (step for step in STEPS if step in (given.only or STEPS)):
                check.write("", f"### {step.capitalize()}", "")
                check.deadline = time.monotonic() + 60 * given.minutes
                getattr(check, step)()
        finally:
            check.end_runs()
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
