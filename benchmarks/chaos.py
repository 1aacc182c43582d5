"""Injects faults into emulated fleets. Each run must end with an unbroken run's very weights.

    python -m benchmarks.chaos [FAULTS] [SEED]

The runs take turns: the trainer and a script that saves in its working folder, each followed and
detached. Where a command gives up with a clear error, or is the thing that was killed, this does
what `status` tells a user to do: it resumes.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.rig.cloud import Cloud, Refusal
from tests.support.aws import launch
from tests.support.cli import GUARD, Cli, read_events, wait_for
from tests.support.datasets import make_dataset
from tests.support.trainer import assert_identical, weights

SCHEDULE = """
trainer: {arch: ARCH, print_freq: 1, checkpoint_every: 2, workers: 0}
phases:
  - {ep: 0, sz: 8, bs: 4}
  - {ep: 1, bs: 6, keep_dl: true}
  - {ep: 2, sz: 16, bs: 4, rect_val: true}
  - {ep: [0, 3], lr: [0.001, 0.01]}
"""
# Its "weights" are a hash of every step, which rank 0 saves beside itself and all ranks read.
SCRIPT = """
import hashlib, json, os, pathlib, signal, time
import torch, torch.distributed as dist

signals, saved = [], pathlib.Path("state.json")
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
dist.init_process_group("gloo")
step, digest = json.loads(saved.read_text()) if saved.exists() else (0, "")
stopping = torch.zeros(1)
while step < 1200 and not stopping:
    share = torch.tensor([int(digest[:6] or "0", 16) + step * dist.get_rank()])
    dist.all_reduce(share)
    step, digest = step + 1, hashlib.sha256(f"{digest} {share}".encode()).hexdigest()
    dist.all_reduce(stopping.fill_(len(signals)))
    time.sleep(0.05 * ("PACED" in os.environ))
    if dist.get_rank() == 0 and step % 20 == 0:
        saved.with_suffix(".tmp").write_text(json.dumps([step, digest]))
        saved.with_suffix(".tmp").replace(saved)
        print(f"saved in attempt {os.environ['IMAGENET18_ATTEMPT']}")
if dist.get_rank() == 0 and not stopping:
    torch.save({"model": {"digest": torch.tensor(list(digest.encode()))}}, "final.pt")
"""
KINDS = ("trainer", "detached script", "detached trainer", "script")


class Scene:
    """One run on a fleet of two, and the things that can be done to it."""

    def __init__(self, folder, data, chance, kind):
        self.chance, self.cli = chance, Cli(folder)
        self.is_script = "script" in kind
        self.detach = ["--detach"] if "detached" in kind else []
        self.cloud = Cloud(folder / "cloud", show=[data])
        self.cloud.ec2.disk_bytes = 1500 << 20
        self.cloud.sign_in(self.cli)
        options = ["--spot", "--max-restarts", 2, "--stall-timeout", "8s"]
        arguments = launch(f"node:{data}", data.with_name("s.yaml"), 2, *options, *self.detach)
        if self.is_script:
            fleet = ["--instance-type", "g4dn.xlarge", "--machines", 2, "--max-cost", 5, "--yes"]
            script = ["--script", data.with_name("hashing.py"), "--env", "PACED=1"]
            arguments = ["launch", *fleet, *options[:3], *script, *self.detach]
        self.command = self.cli.spawn(*arguments)
        self.attempts_hit = 0

    def rank_killed(self):
        self._signal_a_rank(signal.SIGKILL)

    def rank_frozen(self):
        self._signal_a_rank(signal.SIGSTOP)

    def node_0_killed(self):
        self.cloud.ec2.end(self._node(0), "Server.InternalError")

    def node_1_killed(self):
        self.cloud.ec2.end(self._node(1), "Server.InternalError")

    def spot_notice(self):
        """Pauses the ranks until the agent has read the notice, or a quick run might end first."""
        node = self._node(self.chance.randrange(2))
        _signal_ranks(node, signal.SIGSTOP)
        self.cloud.spot_notices.add(node.id)
        wait_for(lambda: node.id in self.cloud.notices_read or not node.alive)
        _signal_ranks(node, signal.SIGCONT)

    def disk_full(self):
        disk = self._node(0).sandbox.inside("/home/imagenet18/imagenet18-work")
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
            while file.write(bytes(1 << 24)):
                pass

    def checkpoint_damaged(self):
        self.node_0_killed()
        s3, bucket = self.cloud.moto("s3"), f"imagenet18-{self.cloud.account}-us-east-1"
        for key in (key for key in self.cloud.stored() if key.endswith("/last.pt")):
            raw = bytearray(s3.get_object(Bucket=bucket, Key=key)["Body"].read())
            raw[self.chance.randrange(len(raw) // 4, len(raw) // 2)] ^= 1
            s3.put_object(Bucket=bucket, Key=key, Body=bytes(raw))

    def ssh_dropped(self):
        for instance in self.cloud.ec2.alive():
            instance.sandbox.drop_connections()

    def command_killed(self):
        self.command.kill()

    def s3_errors(self):
        until, chance = time.monotonic() + 8, random.Random(self.chance.random())

        def interfere(call, perform):
            if call.service == "s3" and time.monotonic() < until and chance.random() < 0.5:
                raise Refusal("SlowDown", status=503)
            return perform()

        self.cloud.interfere = interfere

    def is_training(self):
        """In an attempt that no fault has ended yet."""
        with suppress(OSError, StopIteration, IndexError, AttributeError):
            record = self._record()
            attempt = len(record["attempts"])
            if record["state"] == "running" and attempt > self.attempts_hit:
                results = self._node(0).sandbox.inside(record["nodes"][0]["results"])
                if self.is_script:
                    return f"saved in attempt {attempt}\n" in (results / "node-0.log").read_text()
                steps = read_events(results, "step")
                return sum(step["time"] > record["attempts"][-1]["started"] for step in steps) >= 2
        return False

    def tend(self):
        """Resumes the run if nothing is looking after it. True once it has succeeded."""
        if self.command.poll() is None:
            return False
        if not self.command.stdout.closed:
            output = self.command.communicate()[0]
            (self.cli.folder / "said.txt").open("a").write(output)
            assert self.command.returncode in (0, -signal.SIGKILL) or "Error: " in output, output
            ours = "imagenet18/cli/" if self.is_script else "Traceback"  # a script prints its own
            assert ours not in output and "This is a bug" not in output, output
        state = self.cli.json("status")["state"]
        if state in ("failed", "lost", "stopped"):
            self.command = self.cli.spawn("resume", "--yes", *self.detach)
        return state == "succeeded"

    def inject(self, fault):
        """False if the run ended before it could be."""
        if wait_for(lambda: "now" if self.is_training() else self.tend(), 400, pause=0.2) != "now":
            return False
        print(f"  {fault}", file=sys.stderr, flush=True)
        getattr(self, fault)()
        if fault not in HARMLESS:
            self.attempts_hit = len(self._record()["attempts"])
        return True

    def conclude(self):
        wait_for(self.tend, 600, pause=0.5)
        self.cloud.interfere = lambda call, perform: perform()
        self.cli("fetch")
        final = weights(Path(self.cli.json("status")["results"], "final.pt"))
        wait_for(lambda: not self.cloud.ec2.alive(), 60)
        self.cli("down")
        assert (self.cloud.leftovers(), self.cli.processes(), self.cloud.denied) == ([], [], [])
        return final

    def close(self):
        self.cli.end_leftovers()
        self.cloud.close()

    def _record(self):
        return json.loads((self.cli.home / "runs/imagenet-2/run.json").read_text())

    def _node(self, rank):
        return self.cloud.ec2.instances[self._record()["nodes"][rank]["instance_id"]]

    def _signal_a_rank(self, number):
        _signal_ranks(self._node(self.chance.randrange(2)), number)


def _signal_ranks(node, number):
    for pid in node.sandbox.processes("-u -m training") + node.sandbox.processes("-u hashing.py"):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


HARMLESS = ("ssh_dropped", "command_killed", "s3_errors")
FAULTS = (
    *("rank_killed", "rank_frozen", "node_0_killed", "node_1_killed", "spot_notice"),
    *("disk_full", "checkpoint_damaged", *HARMLESS),
)
# A script has no stall timeout, and no checkpoint to fall back on.
TRAINERS_ONLY = ("rank_frozen", "checkpoint_damaged")


def write_data(folder, arch):
    (folder / "s.yaml").write_text(SCHEDULE.replace("ARCH", arch))
    (folder / "hashing.py").write_text(SCRIPT)
    return make_dataset(folder / "data", train=360)


def unbroken_weights(folder, data, kind):
    workload = ["--data", data, "--schedule", data.with_name("s.yaml")]
    if "script" in kind:
        workload = ["--script", data.with_name("hashing.py")]
    status = Cli(folder).json("launch", "--provider", "local", "--machines", 2, *workload)
    return weights(Path(status["results"], "final.pt"))


def play(folder, data, faults, chance, expected, kind):
    """Returns the faults that were injected."""
    scene = Scene(folder, data, chance, kind)
    try:
        injected = [fault for fault in faults if scene.inject(fault)]
        assert_identical(expected, scene.conclude())
        return injected
    finally:
        scene.close()


if __name__ == "__main__":
    wanted, seed = (int(word) for word in [*sys.argv[1:], *("50", "0")[len(sys.argv) - 1 :]])
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": str(GUARD)}
    dice, done, began = random.Random(seed), Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NETWORK_GUARD_LOG"] = f"{scratch}/strangers"
        dataset = write_data(Path(scratch), "resnet18")
        references, runs = {}, 0
        while done.total() < wanted:
            kind = KINDS[(seed + runs) % len(KINDS)]
            runs += 1
            workload = kind.split()[-1]
            if workload not in references:
                references[workload] = unbroken_weights(Path(scratch, workload), dataset, kind)
            usable = [f for f in FAULTS if workload == "trainer" or f not in TRAINERS_ONLY]
            faults = dice.sample(usable, min(len(usable), wanted - done.total()))
            folder = Path(scratch, f"run-{runs}")
            survived = play(folder, dataset, faults, dice, references[workload], kind)
            done.update(survived)
            print(f"run {runs}, {kind}, is right after: {', '.join(survived)}", flush=True)
        assert not Path(scratch, "strangers").exists()
    print(f"{done.total()} faults in {runs} runs, {time.monotonic() - began:.0f} s: {dict(done)}")
