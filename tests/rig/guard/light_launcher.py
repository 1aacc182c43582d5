"""Stands in for torch's launcher, whose import would be most of a torch-free script's test.

Like it, it has the nodes meet on the master's port before and after their work, starts each rank
in a session of its own, and ends them all on a signal or when one fails.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from string import Template


def hand_over(arguments):
    """Runs a script's ranks, and exits. Returns if the script should have the real launcher."""
    split = arguments.index("--")
    flags = dict(word.partition("=")[::2] for word in arguments[:split])
    script = arguments[split + 1 :]
    try:
        with open(script[0], "rb") as source:  # noqa: PTH123 (a slow import)
            if b"import torch" in source.read():
                return
    except OSError:  # a module
        return
    os._exit(launch(flags, script))


def launch(flags, script):
    node, nodes, each = (int(flags[f"--{n}"]) for n in ("node_rank", "nnodes", "nproc_per_node"))
    peers = meet((flags["--master_addr"], int(flags["--master_port"])), node, nodes)
    signals = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: signals.append(number))
    ranks = []
    for local in range(each):
        place = {
            "RANK": node * each + local,
            "LOCAL_RANK": local,
            "GROUP_RANK": node,
            "WORLD_SIZE": nodes * each,
            "LOCAL_WORLD_SIZE": each,
            "MASTER_ADDR": flags["--master_addr"],
            "MASTER_PORT": flags["--master_port"],
            "TORCHELASTIC_RUN_ID": "none",
        }
        env = os.environ | {name: str(value) for name, value in place.items()}
        words = [Template(word).safe_substitute(local_rank=local) for word in script]
        argv = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *words]
        ranks.append(subprocess.Popen(argv, env=env, start_new_session=True))

    while not signals:
        statuses = [rank.poll() for rank in ranks]
        if any(statuses):
            print(f"failed (exitcode: {next(filter(None, statuses))})", file=sys.stderr)
            break
        if None not in statuses:
            wait_for_all(peers, node)
            return 0
        time.sleep(0.05)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for rank in ranks:
            if rank.poll() is None:
                os.killpg(rank.pid, number)
        for rank in ranks:
            with suppress(subprocess.TimeoutExpired):
                rank.wait(30)
    return 1


def meet(master, node, nodes):
    """Returns node 0's connections to the others, or another's to node 0."""
    if node == 0:
        address = master[0] if master[0].startswith("127.") else ""  # else in a test's own network
        with socket.create_server((address, master[1])) as listener:
            peers = [listener.accept()[0] for _ in range(nodes - 1)]
    else:
        peers = []
        while not peers:
            try:
                peers.append(socket.create_connection(master))
            except OSError:
                time.sleep(0.05)
    wait_for_all(peers, node)
    return peers


def wait_for_all(peers, node):
    with suppress(OSError):  # a lost node is the agent's to report
        if node:
            peers[0].send(b".")
        for peer in peers:
            peer.recv(1)
        for peer in peers if node == 0 else []:
            peer.send(b".")
