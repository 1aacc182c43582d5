"""The real trainer, alone in this process or as several ranks."""

import itertools
import os
import subprocess
import sys

import torch

from imagenet18.formats.states import HeartbeatWriter
from tests.rig.hub import MEAN
from tests.support.cli import ROOT, read_events
from training.args import parse_args
from training.build import train


def train_here(*argv, stop_at_poll=None, device="cpu", is_waiting=bool):
    polls = itertools.count(1)

    def should_stop():
        return stop_at_poll is not None and next(polls) >= stop_at_poll

    return train(
        parse_args([*map(str, argv), "--device", device, "--workers", "0"], 1),
        should_stop,
        HeartbeatWriter(),
        is_waiting,
    )


def torchrun(ranks, *argv, module="training"):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    rendezvous = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    rendezvous.append("--rdzv_id=forked")  # from the server that has torch imported
    done = subprocess.run(
        [*launcher, *rendezvous, "-m", module, *map(str, argv)],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def assert_identical(first, second):
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def assert_started_from_the_hub(results):
    """For `tiny` with one frozen epoch."""
    initial, frozen, final = (
        weights(results / f"{name}.pt") for name in ("initial", "phase-0-16px", "final")
    )
    assert_identical({name: t for name, t in initial.items() if name[:3] != "fc."}, frozen)
    assert not torch.equal(initial["conv1.0.weight"], final["conv1.0.weight"])
    assert list(torch.load(results / "final.pt")["mean"]) == MEAN


def check_exact_resume(data, out, places, *flags):
    argv = [sys.executable, "-m", "tests.support.resume_ranks", data, out, places, *flags]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(argv, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)
    for place in places.split(","):
        assert_identical(weights(out / "unbroken-0/final.pt"), weights(out / place / "final.pt"))
        assert read_events(out / place, "start")[1]["position"]["steps"] > 0
