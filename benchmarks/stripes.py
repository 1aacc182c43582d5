"""Where do the bytes go? Four hosts in network namespaces, with a cable between every two.

    python -m benchmarks.stripes        (as root, with iproute2)

Each cable's counters say how much one host sent to another during the same short training.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from itertools import combinations, permutations
from pathlib import Path

from benchmarks.common import ROOT
from imagenet18.formats.event_types import read_events
from imagenet18.recipe.rings import links, machine_orders

HOSTS = range(4)
PHASES = "[{ep: 0, sz: 16, bs: 24}, {ep: [0, 1], lr: 0.01}]"
MODES = [(striped, compress) for striped in (False, True) for compress in ("none", "fp16")]


def namespace(host):
    return f"imagenet18-{os.getpid()}-{host}"


def address(host):
    return f"10.18.0.{host + 1}"


def ip(host, command):
    return subprocess.check_output(["ip", "-n", namespace(host), *command.split()])


@contextmanager
def network():
    try:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "add", namespace(host)], check=True)
            ip(host, "link set lo up")
            ip(host, "link add cluster up type bridge")
            ip(host, f"address add {address(host)}/32 dev cluster")
        for one, other in combinations(HOSTS, 2):
            ip(one, f"link add to{other} type veth peer name to{one} netns {namespace(other)}")
        for one, other in permutations(HOSTS, 2):
            ip(one, f"link set to{other} up")
            ip(one, f"route add {address(other)} dev to{other} src {address(one)}")
        yield
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", namespace(host)])


def sent():
    counters = {
        pair: ip(pair[0], f"-json -stats link show to{pair[1]}") for pair in permutations(HOSTS, 2)
    }
    return Counter(
        {pair: json.loads(raw)[0]["stats64"]["tx"]["bytes"] for pair, raw in counters.items()}
    )


def train(logdir, striped, compress):
    flags = ["--phases", PHASES, "--arch", "resnet18", "--compress", compress, "--logdir", logdir]
    shared = {
        "WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": address(0),
        "MASTER_PORT": "29500",
    }
    env = os.environ | shared | {"GLOO_SOCKET_IFNAME": "cluster", "OMP_NUM_THREADS": "1"}
    trainer = [
        sys.executable,
        "-m",
        "training",
        "demo",
        "--device",
        "cpu",
        *flags,
        *["--striped"] * striped,
    ]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", namespace(host), *trainer],
            env=env | {"RANK": str(host), "TORCH_CPP_LOG_LEVEL": "ERROR"},
            cwd=ROOT,
            stdout=subprocess.DEVNULL,
        )
        for host in HOSTS
    ]
    assert not any(rank.wait() for rank in ranks)
    return statistics.median(e["seconds"] for e in read_events(Path(logdir)) if e["kind"] == "step")


def expected_shares(striped):
    """gloo sends to the rank before it, so each order is walked backwards."""
    orders = machine_orders(len(HOSTS))[: 4 if striped else 1]
    uses = Counter(hop for order in orders for hop in links(order[::-1]))
    return {pair: uses[pair] / uses.total() for pair in permutations(HOSTS, 2)}


if __name__ == "__main__":
    totals, worst = {}, 0.0
    with network(), tempfile.TemporaryDirectory() as scratch:
        for mode in MODES:
            before = sent()
            step = train(f"{scratch}/{len(totals)}", *mode)
            moved, expected = sent() - before, expected_shares(mode[0])
            totals[mode] = moved.total()
            error = max(
                abs(moved[pair] / moved.total() - share) for pair, share in expected.items()
            )
            worst = max(worst, error)
            print(
                f"{'striped' if mode[0] else 'plain'}, {mode[1]}: {moved.total() / 1e6:,.0f} MB, "
                f"{step * 1000:.0f} ms a step; shares are at most {error:.1%} off the orders'"
            )
            print(
                "  " + " ".join(f"{a}>{b} {moved[a, b] / moved.total():.0%}" for a, b in expected)
            )
    halving = [totals[striped, "fp16"] / totals[striped, "none"] for striped in (False, True)]
    print("fp16's bytes against none's: {:.2f} on one ring, {:.2f} striped".format(*halving))
    sys.exit(worst > 0.03 or max(halving) > 0.55)
