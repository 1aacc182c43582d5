"""Trains on three ranks once unbroken, and then breaks and resumes the run at each given place.

    python -m tests.support.resume_ranks DATA OUT stop-1,kill-9 [TRAINER FLAGS]

The ranks are forked from this process, since importing torch takes longer than these runs.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from imagenet18.formats.states import HeartbeatWriter, Stage
from tests.support.datasets import SMALL_ARCH
from training.args import parse_args
from training.build import train

# On 36 images: rounds 1-4 are steps and 5 validates; 6-7 and 8 under keep_dl; then 9-11 and 12.
PHASES = """
- {ep: 0, sz: 8, bs: 3}
- {ep: 1, bs: 6, keep_dl: true}
- {ep: 2, sz: 16, bs: 4, rect_val: true}
- {ep: [0, 3], lr: [0.01, 0.03]}
"""
RANKS = 3
FORK = multiprocessing.get_context("fork")


class Interrupter(HeartbeatWriter):
    """`stop` and `kill` act in round `at`, and `tear` kills while checkpoint `at` is written."""

    def __init__(self, how, at, pids):
        self.how, self.at, self.pids, self.round = how, int(at), pids, 0
        super().__init__()
        if how == "tear":
            writes = itertools.count(1)
            os.fsync = lambda _: next(writes) == self.at and self.kill_all()

    def next_round(self, step, warming_up):
        self.round += 1

    def beat(self, stage):
        if (self.how, self.round, stage) == ("kill", self.at, Stage.COMPUTING):
            self.kill_all()

    def should_stop(self):
        return self.how == "stop" and self.round >= self.at

    def kill_all(self):
        for pid in [*(pid for pid in self.pids if pid != os.getpid()), os.getpid()]:
            os.kill(pid, signal.SIGKILL)


def one_rank(rank, argv, place, pids):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo"}
    interrupter = Interrupter(*(place if rank == 0 else "unbroken-0").split("-"), pids)
    sys.exit(
        130 * (train(parse_args(argv, RANKS), interrupter.should_stop, interrupter) == "stopped")
    )


def attempt(argv, place):
    """Returns rank 0's exit status."""
    with tempfile.TemporaryDirectory() as folder:
        argv, pids = (
            [*argv, "--dist-url", f"file://{folder}/meet"],
            FORK.Array("i", RANKS, lock=False),
        )
        ranks = [FORK.Process(target=one_rank, args=(n, argv, place, pids)) for n in range(RANKS)]
        for number, rank in enumerate(ranks):
            rank.start()
            pids[number] = rank.pid
        for rank in ranks:
            rank.join()
    return ranks[0].exitcode


def main(data, out, places, *flags):
    for place in ["unbroken-0", *places.split(",")]:
        argv = [data, "--phases", PHASES, "--arch", SMALL_ARCH, "--workers", "0", "--device", "cpu"]
        argv += ["--logdir", str(Path(out, place)), "--auto-resume", *flags]
        if place.startswith("stop"):
            assert attempt(argv, place) == 130
        elif place != "unbroken-0":
            assert attempt([*argv, "--checkpoint-every", "0.001"], place) == -signal.SIGKILL
        assert attempt(argv, "unbroken-0") == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
