"""No file that a script wrote is lost, whatever fails and in whatever order."""

import errno
import itertools
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imagenet18 import polling
from imagenet18.agent.peers import Peers
from imagenet18.agent.results import ScriptFiles
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import files, locks, pack
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.job import Job, NodeSpec
from imagenet18.formats.outputs import UNASKED_BYTES
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.states import State
from imagenet18.formats.transitions import Ended
from imagenet18.parallel import in_background
from imagenet18.plan.workload import Data
from imagenet18.providers.data import DataUploader
from imagenet18.providers.local import LocalProvider
from imagenet18.remote.connection import LocalConnection
from imagenet18.runs import stop
from imagenet18.runs.fetch import fetch
from imagenet18.runs.run import Run
from imagenet18.store.folder import FolderStore
from imagenet18.store.results import Outputs
from tests.support.cli import wait_for
from tests.support.datasets import TINY_SCHEDULE, read_files, write_files
from tests.support.hurried import Clock
from tests.support.release import install_released_run
from tests.support.script import local, wait_until_counting

NODES = st.sampled_from([0, 1])
PATHS = st.sampled_from(["a", "b", "a/b", "猫" * 81 + ".png", "caf\udce9\n"])
WRITES = st.tuples(st.just("write"), NODES, st.sampled_from(["results", "working"]), PATHS)
STEPS = st.one_of(
    WRITES,
    WRITES,
    st.tuples(st.sampled_from(["scan", "unplug", "plug_in", "lose"]), NODES),
    st.tuples(st.sampled_from(["fill", "make_room"]), st.sampled_from([0, 1, "home"])),
    st.sampled_from([("restart",), ("restart",), ("lose", 0, 1)]),
    # A command, and at which request to a node it is killed, cut off, or cut off just once.
    st.tuples(
        st.sampled_from(["fetch", "down"]),
        st.sampled_from([0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 999]),
        st.sampled_from(["killed", "cut off", "a blip"]),
    ),
)


@dataclass(frozen=True)
class Wire(LocalConnection):
    """A connection to one node, on which each request may fail."""

    request: object

    def _run(self, *arguments):
        self.request()
        return super()._run(*arguments)

    def files(self, folder):
        return FarFolder(Path(folder), self.request)


@dataclass(frozen=True)
class FarFolder(FolderStore):
    request: object = None

    def __getattribute__(self, name):
        if name in ("walk", "read", "download", "stamps"):
            object.__getattribute__(self, "request")()
        return object.__getattribute__(self, name)


class World:
    """A script's run on two nodes, with the agents' own lists, and the real `fetch` and `down`."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "run"
        self.nodes = [self.home / f"nodes/{rank}" for rank in (0, 1)]
        self.unplugged, self.full, self.sizes = set(), set(), itertools.count(1)
        self.written = {}  # each file's last content, and the attempt in which it was written
        self.attempt, self.agents = 0, []
        nodes = [Node(n, "h", "", "", str(f), f"{f}/results") for n, f in enumerate(self.nodes)]
        record = replace(RunRecord.blank("run", "local", 0, ""), code="a script", machines=2)
        record = replace(record, state=State.RUNNING, nodes=nodes, attempts=[Attempt(0, 2)])
        write_files(self.home, {"run.json": record.encode().decode()})
        closed = threading.Event()
        closed.set()  # so that the lists lag, until a step scans
        for rank, node in enumerate(self.nodes):
            write_files(node, {"code/train.py": "launched", f"results/node-{rank}.log": ""})
            job = Job("run", 2, [NodeSpec("")], rank, results=f"{node}/results", token="t")
            self.agents.append((replace(job, master_addr="127.0.0.1"), ScriptFiles(job, closed)))
        self.restart()

    @property
    def is_live(self):
        return not Run.open(self.home).record.final

    def write(self, rank, area, path):
        file = self.nodes[rank] / ("code" if area == "working" else f"results/output-{rank}") / path
        content = "x" * next(self.sizes)
        with suppress(OSError):  # a file is in the way of the folder, or the reverse
            if self.is_live and rank not in self.full:
                file.parent.mkdir(exist_ok=True)
                file.write_text(content)
                theirs = self.written.get((1 - rank, area, path))
                if theirs and theirs[1] < self.attempt and (rank, area, path) not in self.written:
                    del self.written[1 - rank, area, path]  # it has rewritten its copy of that
                self.written[rank, area, path] = content, self.attempt

    def scan(self, rank):
        with suppress(OSError):
            if self.is_live:
                self.agents[rank][1].scan()

    def restart(self):
        if not self.is_live:
            return
        self.attempt += 1
        listener, ended = socket.create_server(("127.0.0.1", 0)), threading.Event()
        port = listener.getsockname()[1] - 1
        peers = [
            Peers(replace(job, master_port=port), None if job.node else listener)
            for job, _ in self.agents
        ]
        restores = [
            in_background(lambda files=files, own=own: files.restore(self.attempt, own, ended))
            for (_, files), own in zip(self.agents, peers, strict=True)
        ]
        while not all(each.done() for each in restores):
            for each in peers:
                each.exchange(0.001)
            if any(each.done() and each.exception() for each in restores):
                ended.set()
        for each in peers:
            each.close()
        if any(each.exception() for each in restores):
            assert self.full, [each.exception() for each in restores]
            Run.open(self.home).apply(Ended(State.FAILED, 1))

    def lose(self, *ranks):
        states = [State.LOST if node in ranks else State.FAILED for node in (0, 1)]
        Run.open(self.home).apply(Ended(State.LOST, 1, node_states=tuple(states)))

    def unplug(self, rank):
        self.unplugged.add(rank)

    def plug_in(self, rank):
        self.unplugged.discard(rank)

    def fill(self, disk):
        self.full.add(disk)

    def make_room(self, disk):
        self.full.discard(disk)

    def fetch(self, *cut):
        self._command(lambda run: fetch(run, again=True), *cut)

    def down(self, *cut):
        self._command(lambda run: stop.down(run, print), *cut)

    def _command(self, command, failing, fault):
        run, before = Run.open(self.home), set(threading.enumerate())
        counts = [itertools.count() for _ in self.nodes]

        def request(rank):
            if rank in self.unplugged:
                raise UnreachableError("it is unplugged")
            number = next(counts[rank])
            if number == failing or (number > failing and fault != "a blip"):
                raise KeyboardInterrupt if fault == "killed" else UnreachableError(fault)

        run.provider = LocalProvider(run.options)
        run.provider.connect = lambda _, node: Wire(lambda: request(node.rank))
        with suppress(Error, KeyboardInterrupt):
            command(run)
        wait_for(lambda: set(threading.enumerate()) <= before, pause=0.001)

    def replace_file(self, draft, path):
        """Stands in for the last step of every write."""
        nodes = [rank for rank, node in enumerate(self.nodes) if path.is_relative_to(node)]
        if (nodes or ["home"])[0] in self.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.replace(draft, path)  # noqa: PTH105

    def missing(self, *places):
        found = {p.read_bytes() for place in places for p in place.rglob("*") if p.is_file()}
        return [file for file, (text, _) in self.written.items() if text.encode() not in found]


@settings(max_examples=60)
@given(st.lists(WRITES, max_size=4), st.lists(STEPS, max_size=14))
@example([("write", 1, "results", "a")], [("lose", 0, 1), ("down", 1, "a blip")])
@example([("write", 1, "results", "a")], [("unplug", 1), ("lose", 1), ("fetch", 999, "")])
@example([("write", 0, "working", "a")], [("fill", 0), ("scan", 0), ("down", 999, "")])
def test_no_order_of_faults_loses_a_file_and_in_the_end_all_are_home(writes, steps):
    with TemporaryDirectory() as folder:
        world = World(Path(folder))
        with patch.object(files.Path, "replace", lambda a, b: world.replace_file(a, Path(b))):
            for name, *arguments in [*writes, *steps]:
                getattr(world, name)(*arguments)
                assert world.missing(world.folder) == []
        world.unplugged.clear()
        world.down(999, None)
        assert [node for node in world.nodes if node.exists()] == []
        assert world.missing(world.home) == []
        assert not list(world.home.rglob("train.py"))


def test_a_working_folders_new_and_changed_files_come_home_but_no_cache(cli):
    script = """
import os, pathlib, helper
pathlib.Path("outputs/1").mkdir(parents=True)
for name in ("outputs/1/model.pt", "config.txt", "猫" * 81 + ".png", "caf\\udce9\\n"):
    pathlib.Path(name).write_text("new")
"""
    write_files(cli.folder / "code", {"s.py": script, "helper.py": "", "config.txt": "old"})
    status = cli.json("launch", "--provider", "local", "--code", "code", "--script", "s.py")
    names = ["outputs/1/model.pt", "config.txt", "猫" * 81 + ".png", "caf\udce9\n"]
    results = Path(status["results"])
    assert read_files(results) == dict.fromkeys(names, "new")

    (results / "config.txt").write_text("edited here")
    (results / "outputs/1/model.pt").unlink()  # the record still says that all is fetched
    cli("down")
    assert read_files(results) == dict.fromkeys(names, "new") | {"config.txt": "edited here"}


def test_a_dataset_waits_on_its_node_until_it_is_asked_for_and_down_asks(cli):
    script = f"open('model', 'w').write('x'); open('set.tar', 'w').truncate({UNASKED_BYTES + 1})"
    write_files(cli.folder, {"s.py": script})
    done = cli("launch", "--provider", "local", "--script", "s.py")
    assert "fetch --all imagenet-1" in done.stderr
    assert read_files(cli.home / "runs/imagenet-1/results") == {"model": "x"}
    said = cli.error("down", status=1)
    assert "the largest set.tar) are only on its nodes" in said
    assert (cli.node_folder("imagenet-1", 0) / "code/set.tar").exists()

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    assert "Delete them?" in cli("down", stdin=terminal, input=None).stderr
    assert not cli.node_folder("imagenet-1", 0).exists()


def test_more_files_than_come_unasked_are_brought_by_fetch_all(cli):
    write_files(cli.folder, {"s.py": "for n in range(10_003): open(f'{n}.jpg', 'w').close()"})
    results = Path(cli.json("launch", "--provider", "local", "--script", "s.py")["results"])
    assert len(list(results.iterdir())) == 10_000
    cli("fetch", "--all")
    assert len(list(results.iterdir())) == 10_003
    cli("down")


@pytest.mark.slow
def test_a_fetch_that_missed_a_host_says_so_and_down_keeps_its_folder(cli, hosts):
    both = hosts.add(), hosts.add()
    write_files(cli.folder, {"s.py": "import os; open(f'{os.environ[\"RANK\"]}.txt', 'w').close()"})
    cli("launch", *hosts.options(*(host.name for host in both)), "--script", "s.py", "--detach")
    wait_for(lambda: cli.json("status")["state"] == "succeeded", pause=0.5)
    record = json.loads((path := cli.home / "runs/imagenet-2/run.json").read_text())
    record["node_states"][1], name = "lost", record["nodes"][1]["host"]
    record["nodes"][1]["host"] = "127.0.0.1:9"
    path.write_text(json.dumps(record))
    assert "node 1 was missed" in cli("fetch").stderr
    assert "node 1 keeps its folder" in cli("down").stderr

    path.write_text(path.read_text().replace("127.0.0.1:9", name))
    assert "missed" not in cli("fetch").stderr
    assert read_files(path.with_name("results")).keys() == {"0.txt", "1.txt"}
    cli("down")
    assert [found for host in both for found in host.home.rglob("node-?")] == []


def test_a_run_whose_state_is_unknown_is_in_no_sweep(cli):
    run = install_released_run(cli, version=99)
    for sweep in (["--state", "lost"], ["--older-than", "0s"], ["--all"]):
        assert "unknown" in cli("down", *sweep, "--purge", "--yes").stderr
        assert (run / "events.jsonl").exists()


@pytest.mark.parametrize("broken", ["rm", "the agent"])
def test_down_believes_an_exit_status(cli, broken):
    cli(*local(1), "--", "once")
    if broken == "rm":
        write_files(cli.folder, {"bin/rm": "#!/bin/sh\necho busy >&2; exit 1"})
        (cli.folder / "bin/rm").chmod(0o755)
        cli.env["PATH"] = f"{cli.folder}/bin:{cli.env['PATH']}"
    else:
        record = json.loads((path := cli.home / "runs/imagenet-1/run.json").read_text())
        record["nodes"][0]["python"] = "false"
        path.write_text(json.dumps(record))
    assert "imagenet-1 may not be down" in cli.error("down", "imagenet-1", status=1)
    assert not Run.open(cli.home / "runs/imagenet-1").record.removed


@pytest.mark.parametrize("how", ["it ends", "down", "its agent is killed"])
def test_a_child_in_a_session_of_its_own_ends_with_the_run(cli, how):
    script = """
import os, subprocess, sys, time
env = os.environ if sys.argv[1] == "its agent is killed" else {}
detached = "sleep 999 >/dev/null 2>&1 & echo $!"
pid = subprocess.check_output(["sh", "-c", detached], start_new_session=True, env=env)
print("child", int(pid), "in attempt 1")
time.sleep(0 if sys.argv[1] == "it ends" else 999)
"""
    write_files(cli.folder, {"s.py": script})
    cli("launch", "--provider", "local", "--script", "s.py", "--detach", "--", how)
    wait_until_counting(cli)
    child = Path(f"/proc/{cli('logs').stdout.split()[1]}/cmdline")
    if how == "its agent is killed":
        os.kill(cli.pid("imagenet-1", 0, "agent.lock"), signal.SIGKILL)
    if how != "it ends":
        assert b"sleep" in child.read_bytes()
        cli("down", "--yes")

    def is_gone():
        with suppress(OSError):
            return not child.read_bytes()
        return True

    wait_for(is_gone, 20)


def test_a_process_id_from_another_host_is_never_signalled(tmp_path):
    """On a shared disk the lock is held, and its id is that of some other process here."""
    lock = tmp_path / "lock"
    hold = f"from imagenet18.formats.locks import *; hold(Path('{lock}')); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-uc", hold], **pipes) as holder,
        subprocess.Popen(["cat"], **pipes) as stranger,
    ):
        holder.stdout.readline()
        lock.write_text(str(stranger.pid))
        assert (locks.holder(lock), locks.signal_holder(lock, 9)) == (stranger.pid, False)
        lock.write_text(str(holder.pid))
        assert locks.signal_holder(lock, signal.SIGKILL)
        assert (holder.wait(), stranger.poll()) == (-signal.SIGKILL, None)


@pytest.mark.parametrize("outage", [100, 999_999])
def test_a_late_break_of_an_upload_is_waited_out_or_is_an_error(cli, colours, monkeypatch, outage):
    (cli.folder / "s.yaml").write_text(TINY_SCHEDULE.replace("bs: 6", "bs: 6, trndir: -sz/20"))
    cli("data", "prepare", colours, "pack", "--schedule", "s.yaml")
    monkeypatch.setattr(polling, "time", clock := Clock())

    def request():
        if 5000 <= clock.now < 5000 + outage:
            raise UnreachableError("the host stopped answering")

    (folder := cli.folder / "node").mkdir()
    nodes, data = [Node(0, "", "", "", str(folder), "")], Data("data/dataset", "", ["-sz/20", ""])
    uploader = DataUploader(cli.folder / "pack", data, "../cache", "id", print)
    uploader.send_first(nodes, nodes, lambda _: Wire(request))
    clock.now = 5000
    if outage == 100:
        uploader.send_the_rest()
    else:
        with pytest.raises(Error, match="the upload of the data broke: the host stopped"):
            uploader.send_the_rest()
    assert bool(list(folder.glob(f"data/dataset/{pack.ARRIVING}*"))) == (outage != 100)


def test_a_listed_file_that_cannot_be_found_keeps_its_nodes_folder(tmp_path, monkeypatch):
    world = World(tmp_path)
    world.write(1, "working", "model")
    monkeypatch.setattr(Outputs, "name", lambda _, path: f"{path}/misspelt")
    with pytest.raises(Error, match="1 listed file cannot be found, such as node 1's model"):
        stop.down(Run.open(world.home), print)
    assert world.missing(world.nodes[1]) == []
