"""Connect, upload and start on 16 hosts, 50 ms away, beside parallel `tar | ssh`.

    python -m benchmarks.ssh_start

The hosts are the tests' sandboxes. Both sides send the same code to an empty folder, and start
the same detached command, so that neither pays for 16 Pythons on one machine's cores.
"""

import asyncio
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common import ROOT, imagenet18
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.record import Node
from imagenet18.parallel import in_parallel
from imagenet18.plan.plan import job_of
from imagenet18.providers import get_provider, load_options
from imagenet18.providers.deploy import Deployment
from imagenet18.runs.planning import Planner
from imagenet18.runs.start import new_run
from tests.rig.hosts import Hosts
from tests.rig.sandbox import LOGIN, PYTHON, free_port

HOSTS, ROUND_TRIP, ROUNDS = 16, 0.05, 5
WORKDIR = f"/home/{LOGIN}/work"
START = "setsid sleep 1 </dev/null >/dev/null 2>&1 &"


def relay(ports):
    """Passes each port's traffic on to its host, half a round trip late in each direction."""

    async def carry(reader, writer):
        queue, loop = asyncio.Queue(), asyncio.get_running_loop()

        async def deliver():
            while True:
                due, data = await queue.get()
                await asyncio.sleep(due - loop.time())
                if not data:
                    return writer.close()
                writer.write(data)

        delivering, data = asyncio.create_task(deliver()), True
        while data:
            try:
                data = await reader.read(1 << 16)
            except ConnectionError:
                data = b""
            queue.put_nowait((loop.time() + ROUND_TRIP / 2, data))
        await delivering

    async def serve(front, back):
        async def connected(reader, writer):
            await asyncio.sleep(ROUND_TRIP)  # TCP's own handshake
            host_reader, host_writer = await asyncio.open_connection("127.0.0.1", back)
            await asyncio.gather(carry(reader, host_writer), carry(host_reader, writer))

        await (await asyncio.start_server(connected, "127.0.0.1", front)).serve_forever()

    async def serve_all():
        await asyncio.gather(*(serve(front, back) for front, back in ports.items()))

    asyncio.run(serve_all())


def ours(options):
    provider = get_provider(options)
    plan = Planner(options).plan(provider)
    run, names = new_run(provider, plan), Path(options.hosts).read_text().split()
    nodes = [Node(n, name, PYTHON, WORKDIR, f"{WORKDIR}/node", "") for n, name in enumerate(names)]
    run.record = replace(run.record, nodes=nodes, attempts=[Attempt(0, HOSTS)])
    connect = partial(provider.connect, run)
    began = time.monotonic()
    Deployment(plan, job_of(plan, ""), run, connect, nodes).send_agent()
    in_parallel(lambda node: connect(node).run(["sh", "-c", START]), nodes)
    seconds = time.monotonic() - began
    for node in nodes:
        connect(node).close()
    return seconds


def tar_and_ssh(ports, keys):
    code = "--exclude=__pycache__ imagenet18 training schedules setup_scripts"
    ssh = f"ssh -F /dev/null -i {keys}/id_ed25519 -o UserKnownHostsFile={keys}/known_hosts"
    remote = f"mkdir {WORKDIR} && tar -xzf - -C {WORKDIR} && {{ {START} }}"
    began = time.monotonic()
    copies = [
        subprocess.Popen(
            f"tar -czf - {code} | {ssh} -p {port} {LOGIN}@127.0.0.1 '{remote}'",
            shell=True,
            cwd=ROOT,
        )
        for port in ports
    ]
    assert not any(copy.wait() for copy in copies)
    return time.monotonic() - began


def main(scratch, hosts):
    ports = {free_port(): hosts.add().port for _ in range(HOSTS)}
    with (hosts.ssh_folder / "known_hosts").open("a") as file:
        for front, host in zip(ports, hosts.sandboxes, strict=True):
            file.write(f"[127.0.0.1]:{front} {host.public_key}\n")
    multiprocessing.Process(target=relay, args=(ports,), daemon=True).start()
    flags = hosts.options(*(f"{LOGIN}@127.0.0.1:{port}" for port in ports))
    options = load_options({"hosts": str(flags[3]), "python": PYTHON, "data": "demo"})

    def cold(measure, *arguments):
        for host in hosts.sandboxes:
            shutil.rmtree(host.home / LOGIN / "work", ignore_errors=True)
            host.drop_connections()  # or the last round's control masters would serve this one
        time.sleep(1)
        return measure(*arguments)

    rounds = [
        (cold(ours, options), cold(tar_and_ssh, ports, hosts.ssh_folder)) for _ in range(ROUNDS)
    ]
    mine, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"ours {mine:.2f} s, tar | ssh {theirs:.2f} s: {mine / theirs:.2f} x")
    began = time.monotonic()
    imagenet18(scratch / "state", "launch", *flags, "--data", "demo", "--detach")
    print(f"a whole `launch --detach`, checks and agents too: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HOME": folder, "IMAGENET18_HOME": f"{folder}/state"}
        rig = Hosts(Path(folder, "hosts"), Path(folder, ".ssh"))
        try:
            main(Path(folder), rig)
        finally:
            rig.close()
