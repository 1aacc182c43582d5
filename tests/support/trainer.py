"""The real trainer, alone in this process or as several ranks."""

import itertools
import os
import subprocess
import sys

import torch

from imagenet18.formats.beat import Pulse
from tests.support.cli import ROOT
from training.assembly import train
from training.request import read_request


def train_here(*argv, stop_at_poll=None):
    polls = itertools.count(1)

    def should_stop():
        return stop_at_poll is not None and next(polls) >= stop_at_poll

    return train(
        read_request([*map(str, argv), "--device", "cpu", "--workers", "0"], 1),
        should_stop,
        Pulse(),
    )


def torchrun(ranks, *argv, module="training"):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    rendezvous = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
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
