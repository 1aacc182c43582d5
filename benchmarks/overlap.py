"""A step's time with --overlap-step, over the ordinary step's, on two machines of one core each.

    python -m benchmarks.overlap        (as root, with iproute2)

It trains ResNet-50 on tiny batches, where the update is a large part of a step. The two kinds of
step take turns in the same processes, so that both meet the same noise. The ranks talk over the
loopback of a network namespace, first as it is and then slowed down.
"""

import os
import subprocess
import sys
import time
from statistics import median, quantiles

import torch
from torchvision.models import resnet50

from benchmarks.common import ROOT, table
from imagenet18.recipe.settings import TrainConfig
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine

OPTIMIZERS = ("sgd", "adamw", "rmsprop")
BATCH, SIZE = 8, 32
WARM_UP, PAIRS = 3, 40
GBIT = 4  # for both directions together


def step_seconds(engine, world):
    images = torch.randn(BATCH, 3, SIZE, SIZE).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (BATCH,))
    world.barrier()
    start = time.perf_counter()
    engine.begin_step(1e-5)
    engine.forward_backward(images, labels, 1.0, True)
    engine.end_step()
    world.barrier()
    return time.perf_counter() - start


def compare(optimizer, world):
    def build(overlap):
        config = TrainConfig(precision="fp32", optimizer=optimizer, overlap_step=overlap)
        return Engine(resnet50().to(memory_format=torch.channels_last), config, world, SIZE)

    engines = build(False), build(True)
    pairs = [[step_seconds(each, world) for each in engines] for _ in range(WARM_UP + PAIRS)]
    low, middle, high = quantiles(overlapped / plain for plain, overlapped in pairs[WARM_UP:])
    plain = median(plain for plain, _ in pairs[WARM_UP:])
    return f"{middle:.2f} ({low:.2f} to {high:.2f}) of {plain * 1e3:.0f} ms"


def one_rank():
    world = World.join(choose_device("cpu", 0), None, "env://")
    print("\n".join(compare(optimizer, world) for optimizer in OPTIMIZERS))
    world.leave()


def on_two_ranks(namespace):
    """Returns the first rank's figure for each optimiser."""
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    env["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # it warns that the namespace has no host names
    argv = ["ip", "netns", "exec", namespace, sys.executable, "-m", "benchmarks.overlap", "rank"]
    ranks = [
        subprocess.Popen(argv, env=env | {"RANK": n}, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for n in "01"
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks)
    return printed[0].splitlines()


def main():
    namespace = f"imagenet18-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        subprocess.run(["ip", "-n", namespace, "link", "set", "lo", "up"], check=True)
        rows = [["Loopback", *on_two_ranks(namespace)]]
        limit = f"qdisc add dev lo root tbf rate {GBIT}gbit burst 1mb latency 100ms"
        subprocess.run(["tc", "-n", namespace, *limit.split()], check=True)
        rows.append([f"{GBIT // 2} Gbit/s each way", *on_two_ranks(namespace)])
    finally:
        subprocess.run(["ip", "netns", "delete", namespace])
    print("\n".join(table(["Network", *OPTIMIZERS], rows)))


if __name__ == "__main__":
    one_rank() if sys.argv[1:] == ["rank"] else main()
