"""Paid time outside training on an emulated fleet of two, for this code and the release's.

    python -m benchmarks.idle_time [--rounds 1] [--keep FOLDER]

Both versions meet the same delays, which `--help` lists. The chain is those that cannot overlap:
boot + max(S3, pip, cold import). Paid time comes from the emulator, and training time from the
trainer's `start` and `end` events. It exits with 1 if the rest is over 1.15 times the chain.

With `--keep`, each run's folder has a timeline.txt of the nodes' processes and the calls to AWS.
It needs the release's commit, and what the tests' sandboxes need. Both nodes and the emulator
share this machine's cores, so work that only needs a CPU takes longer than on a fleet.
"""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from werkzeug.wrappers import Response

from tests.rig.cloud import USER, Call, Cloud
from tests.rig.sandbox import why_not
from tests.support.aws import launch
from tests.support.cli import GUARD, ROOT, Cli, read_events
from tests.support.datasets import make_dataset

LIMIT, MACHINES, TODAY = 1.15, 2, "today"
COMMIT = "845be47"
MISSING = "simplejpeg"  # the trainer imports it
# Boot and S3 are what `estimate` assumes for ImageNet. The rest are guesses: no fleet was timed.
DELAYS = {
    "boot": (240, "from RunInstances until sshd starts"),
    "s3": (37.5, "from a node's first request for a shard until it has them all"),
    "pip": (20, "added to the install of the package that the nodes lack"),
    "cold_import": (30, "added to a node's first import of torch"),
    "power_off": (15, "a machine's own shutdown, which is billed"),
    "termination": (60, "from shutting-down to terminated, which is not billed"),
    "latency": (0.02, "added to every call to S3"),
}
SCHEDULE = """
trainer: {arch: resnet18, workers: 0}
phases:
  - {ep: 0, sz: 16, bs: 6}
  - {ep: [0, 2], lr: [0.001, 0.01]}
"""
# Runs at the start of every Python on a node: hides a package, and delays pip and torch.
IMAGE_HOOK = """
import atexit, os, sys, time
from importlib import machinery

def note(what, began):
    with open("/run/rig/spans", "a") as file:
        file.write(f"{began} {time.time()} {what}\\n")

class Hiding(machinery.FileFinder):
    def find_spec(self, name, target=None):
        return None if name == MISSING else super().find_spec(name, target)

def load_torch(event, arguments):
    global loaded
    if event == "import" and not loaded and arguments[0].partition(".")[0] == "torch":
        loaded, began = True, time.time()
        try:
            os.symlink(str(began), "/run/rig/first-import")  # atomic, so only one is the first
        except FileExistsError:
            pass
        if (left := float(os.readlink("/run/rig/first-import")) + COLD_IMPORT - began) > 0:
            time.sleep(left)
            note("delay: cold import", began)

started, loaded = time.time(), False
command = " ".join(" ".join(sys.orig_argv[1:]).split())[:70]
note(f"start: {command}", started)
atexit.register(note, f"process: {command}", started)
sys.path_importer_cache[PACKAGES] = Hiding(
    PACKAGES,
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)
sys.addaudithook(load_torch)
if command.startswith("-m pip install"):
    time.sleep(PIP)
    note("delay: pip", started)
"""


@dataclass(frozen=True, order=True)
class Span:
    began: float
    ended: float
    who: str  # an instance's id, or USER
    what: str


class SlowCloud(Cloud):
    """An account with the delays, which records when each call and each delay took place."""

    def __init__(self, folder: Path, delays: argparse.Namespace) -> None:
        super().__init__(folder)
        self.delays, self.interfere = delays, self._delay
        self._spans: list[Span] = []
        self._first_shard: dict[str, float] = {}
        self.ec2.image, self.ec2.boot_seconds = self._make_image, lambda _: delays.boot
        self.ec2.poweroff_seconds = delays.power_off
        self.ec2.termination_seconds = delays.termination

    def put_pack(self, pack: Path) -> str:
        self.moto("s3").create_bucket(Bucket=(bucket := f"data-{self.account}"))
        for file in pack.iterdir():
            self.moto("s3").upload_file(file, bucket, f"pack/{file.name}")
        return f"s3://{bucket}/pack"

    def spans(self) -> list[Span]:
        found = list(self._spans)
        for name, instance in self.ec2.instances.items():
            for line in (self.folder / name / "run/rig/spans").read_text().splitlines():
                began, ended, what = line.split(" ", 2)
                found.append(Span(float(began), float(ended), name, what))
            found.append(Span(instance.ended, instance.ended, name, f"ended: {instance.reason}"))
            if instance.powered_off:
                found.append(Span(instance.powered_off, instance.ended, name, "delay: power-off"))
        return sorted(found)

    def _note(self, began: float, who: str, what: str) -> None:
        self._spans.append(Span(began, time.time(), who, what))

    def _make_image(self, folder: Path) -> None:
        packages = folder / f"opt/pytorch/lib/python{sysconfig.get_python_version()}/site-packages"
        packages.mkdir(parents=True)
        values = {"MISSING": MISSING, "PACKAGES": sysconfig.get_path("purelib")}
        values |= {"PIP": self.delays.pip, "COLD_IMPORT": self.delays.cold_import}
        header = "".join(f"{name} = {value!r}\n" for name, value in values.items())
        (packages / "slow_image.py").write_text(header + IMAGE_HOOK)
        (packages / "slow_image.pth").write_text("import slow_image\n")
        self._note(self.ec2.instances[folder.name].created, folder.name, "delay: boot")

    def _delay(self, call: Call, perform: Callable[[], Response]) -> Response:
        began = time.time()
        try:
            time.sleep(self.delays.latency if call.service == "s3" else 0)
            response = perform()
        finally:
            self._note(began, call.caller, f"{call.name} {call.resource.rpartition('/')[2]}")
        # A HEAD, or a read of one byte, moves no data.
        if call.caller != USER and call.resource.endswith(".shard") and len(response.data) > 1:
            response.response = self._trickle(call.caller, response.data)
        return response

    def _trickle(self, node: str, body: bytes) -> Iterator[bytes]:
        """Sends a byte a second, so that no read times out, and the rest when it is due."""
        began, sent = self._first_shard.setdefault(node, time.time()), 0
        while (left := began + self.delays.s3 - time.time()) > 0:
            if sent < len(body) - 1:
                yield body[sent : (sent := sent + 1)]
            time.sleep(min(left, 1))
        self._note(began, node, "delay: s3")
        yield body[sent:]


def make_wheelhouse(folder: Path) -> None:
    """Makes a wheel of the missing package from this environment's copy."""
    package = importlib.metadata.distribution(MISSING)
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{MISSING}-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files or []:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))


def check_delays(cloud: SlowCloud, spans: list[Span], training_began: float, exited: float) -> None:
    """Fails unless each node met each delay in full. Only those at the end may be avoided."""
    delays = cloud.delays
    before = {"boot": delays.boot, "s3": delays.s3, "pip": delays.pip}
    before["cold import"] = delays.cold_import
    assert len(cloud.ec2.instances) == MACHINES, "the run rented more than one fleet"
    for name, instance in cloud.ec2.instances.items():
        for delay, seconds in before.items():
            met = [s for s in spans if (s.who, s.what) == (name, f"delay: {delay}")]
            full = any(s.began + seconds - 0.01 <= s.ended <= training_began for s in met)
            assert full or not seconds, f"{name} trained without waiting for {delay}"
        if instance.reason == "Client.InstanceInitiatedShutdown":
            assert instance.ended >= instance.powered_off + delays.power_off
        if instance.state == "terminated":
            assert exited >= instance.ended + delays.termination


def write_timeline(path: Path, spans: list[Span], machines: list[str]) -> None:
    """Writes each span's beginning and end, in seconds since the first machine was created."""
    names = {name: f"machine {number}" for number, name in enumerate(machines)} | {USER: "launcher"}
    zero = min(span.began for span in spans if span.what == "delay: boot")
    with path.open("w") as file:
        file.write(f"0 is {time.strftime('%X', time.localtime(zero))} + {zero % 1:.3f} s\n")
        for span in sorted(spans):
            times = f"{span.began - zero:7.2f} {span.ended - zero:7.2f}"
            file.write(f"{times}  {names.get(span.who, span.who):9}  {span.what}\n")


def measure(cli: Cli, scratch: Path, flags: argparse.Namespace) -> dict[str, float]:
    """Launches once, attached, and returns the figures in seconds."""
    cloud = SlowCloud(cli.folder / "cloud", flags)
    try:
        data, wheels = cloud.put_pack(scratch / "pack"), ["--wheelhouse", scratch / "wheels"]
        command = cloud.sign_in(cli).spawn(*launch(data, scratch / "s.yaml", MACHINES, *wheels))
        said, exited = command.communicate(timeout=3600)[0], time.time()
        assert (command.returncode, cloud.denied, cloud.ec2.alive()) == (0, [], []), said
        (run,) = (path.parent for path in cli.home.glob("runs/*/run.json"))
        (start,), (end,) = read_events(run, "start"), read_events(run, "end")
        record = json.loads((run / "run.json").read_text())
        assert (record["state"], end["reason"]) == ("succeeded", "completed"), said
        spans, machines = cloud.spans(), cloud.ec2.instances
        check_delays(cloud, spans, start["time"], exited)
    finally:
        cli.end_leftovers()
        cloud.close()

    training = Span(start["time"], end["time"], "trainer", "training")
    fetched = (run / "final.pt").stat().st_ctime
    marks = [training, Span(fetched, exited, USER, "has the model, until it exits")]
    write_timeline(cli.folder / "timeline.txt", spans + marks, [*machines])
    fleet = machines.values()
    paid = statistics.mean(machine.ended - machine.created for machine in fleet)
    # The release meets the cold import in its workers, and the chain has that already.
    warm_start = ("start: -m torch.distributed", "delay: cold import")
    workers = max(s.ended for s in spans if s.what.startswith(warm_start))
    uploads = [s for s in spans if s.what.startswith("s3:PutObject") and s.what.endswith(".pt")]
    uploads = [s for s in uploads if s.ended > training.ended] or [Span(0, 0, "", "")]
    last_upload = max(s.ended for s in uploads) - max(uploads[0].began, training.ended)
    stages = record["attempts"][-1].get("stages", {})
    return {
        "paid": paid,
        "training": training.ended - training.began,
        "paid outside training": paid - (training.ended - training.began),
        "workers' start": training.began - workers,
        "last upload": max(last_upload, 0),
        "billed power-off": statistics.mean(m.ended - (m.powered_off or m.ended) for m in fleet),
        "end of training to model fetched": fetched - training.ended,
        "end of training to exit": exited - training.ended,
    } | {f"recorded stage: {name}": seconds for name, seconds in stages.items()}


def summary(values: list[float], digits: int) -> str:
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def report(results: dict[str, list[dict[str, float]]], flags: argparse.Namespace) -> float:
    """Prints medians and ranges, and returns this code's ratio to the chain."""
    chain = flags.boot + max(flags.s3, flags.pip, flags.cold_import)
    ratio = "ratio to the chain"
    for run in (run for runs in results.values() for run in runs):
        run[ratio] = run["paid outside training"] / chain
    print("\nDelays:", ", ".join(f"{name} {getattr(flags, name):g} s" for name in DELAYS))
    print(f"Chain: boot + max(s3, pip, cold_import) = {chain:g} s\n")
    print(f"{'Median (range), in seconds':48}" + "".join(f"{name:26}" for name in results))
    for name in results[TODAY][0]:
        columns = ([run[name] for run in runs if name in run] for runs in results.values())
        cells = (summary(c, 3 if name == ratio else 1) if c else "" for c in columns)
        print(f"{name:48}" + "".join(f"{cell:26}" for cell in cells))
    return statistics.median(run[ratio] for run in results[TODAY])


def check_out(folder: Path) -> bool:
    """Unpacks the release into `folder`. False if this checkout lacks it."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode == 0:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return archive.returncode == 0


def released_cli(code: Path, folder: Path) -> Cli:
    main = f"import sys; sys.path.insert(0, {str(code)!r}); import imagenet18.__main__"
    return Cli(folder, (sys.executable, "-c", main))


def main(scratch: Path, flags: argparse.Namespace) -> int:
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": str(GUARD)}
    os.environ["NETWORK_GUARD_LOG"] = str(strangers := scratch / "strangers")
    (code := scratch / "release").mkdir(parents=True)
    if problem := why_not() or (not check_out(code) and f"this checkout lacks {COMMIT}"):
        sys.exit(problem)
    (scratch / "s.yaml").write_text(SCHEDULE)
    make_wheelhouse(scratch / "wheels")
    images = make_dataset(scratch / "images")
    released_cli(code, scratch / "packing")("data", "prepare", images, scratch / "pack")
    versions = {TODAY: Cli, COMMIT: lambda folder: released_cli(code, folder)}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in versions}
    for number in range(1, flags.rounds + 1):
        for name, make_cli in versions.items():
            results[name].append(
                run := measure(make_cli(scratch / f"{name}-{number}"), scratch, flags)
            )
            idle = run["paid outside training"]
            print(f"{name}, round {number}: {idle:.1f} s paid outside training", flush=True)
    assert not strangers.exists(), strangers.read_text()
    ratio = report(results, flags)
    print(f"\n{ratio:.3f} times the chain is {'over' if ratio > LIMIT else 'within'} {LIMIT}")
    return int(ratio > LIMIT)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, (seconds, meaning) in DELAYS.items():
        flag, text = f"--{name.replace('_', '-')}", f"{meaning} (default {seconds})"
        parser.add_argument(flag, type=float, default=seconds, metavar="SECONDS", help=text)
    parser.add_argument("--rounds", type=int, default=1, help="runs of each version (default 1)")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new folder to keep the runs in"
    )
    flags = parser.parse_args()
    if flags.rounds < 1 or flags.boot <= 0 or min(getattr(flags, name) for name in DELAYS) < 0:
        parser.error("--rounds and --boot must be positive, and no delay can be negative")
    return flags


if __name__ == "__main__":
    options = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main((options.keep or Path(temporary)).resolve(), options))
