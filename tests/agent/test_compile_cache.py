"""The compile cache's way from one node to the next, through a real folder."""

import hmac
import io
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import pytest

from imagenet18.agent import compile_cache
from imagenet18.agent.compile_cache import CompileCache
from imagenet18.formats.job import CompileCacheSpec, Job, command, log_name, state_name, stop_name
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import NodeStatus, State
from imagenet18.providers.base import Launch
from imagenet18.providers.scheduler import batch_job
from tests.support.cli import ROOT, wait_for
from tests.support.scheduled import planned
from tests.support.script import one_node_job, shell_job


class Nodes:
    """New nodes, one after another, that share a store."""

    def __init__(self, folder):
        self.folder, self.store = folder, folder / f"compiled-{os.getuid()}"

    def start(self, secret="", saves=True):
        self.cache = Path(mkdtemp(dir=self.folder), "cache")
        spec = CompileCacheSpec(str(self.cache), str(self.folder / "compiled"), secret)
        self.agent = CompileCache(spec, None, saves)
        wait_for(lambda: self.agent.ready)
        files = (path for path in self.cache.rglob("*") if path.is_file())
        return {str(path.relative_to(self.cache)): path.read_text() for path in files}

    def compile(self, files):
        for name, text in files.items():
            (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
            (self.cache / name).write_text(text)

    def end(self):
        self.agent.finish()

    def run(self, files=None, **options):
        """Returns what the node had when its workers started."""
        found = self.start(**options)
        self.compile(files or {})
        self.end()
        return found

    @property
    def archive(self):
        (path,) = self.store.iterdir()
        return path


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_LAST_SAVE_SECONDS", 60)  # however busy the machine is
    return Nodes(tmp_path)


def test_each_run_adds_its_finished_files_to_the_last_ones(nodes, capsys, monkeypatch):
    monkeypatch.setattr(compile_cache, "_LINKING_SECONDS", 60)
    transient = ["locks/a", "a/b.lock", "a/tmp.pid_1/k.cubin", "a/.1.2.tmp", "a/half-linked.so"]
    assert nodes.start() == {}
    nodes.compile({"a/one.so": "1"} | dict.fromkeys(transient, ""))
    os.utime(nodes.cache / "a/one.so", (0, 0))
    (nodes.cache / "link").symlink_to(nodes.cache / "a/one.so")
    nodes.end()
    monkeypatch.setattr(compile_cache, "_LINKING_SECONDS", 0)
    assert nodes.run({"b/two": "2"}) == {"a/one.so": "1"}
    assert nodes.run() == {"a/one.so": "1", "b/two": "2"}
    assert (nodes.store.stat().st_mode & 0o777, capsys.readouterr().out) == (0o700, "")


def test_only_node_0_saves_and_only_a_gain(nodes):
    nodes.run({"one": "1"})
    stored = nodes.archive.stat().st_ino
    nodes.run({"one": "1"})
    assert nodes.run({"two": "2"}, saves=False) == {"one": "1"}
    assert nodes.archive.stat().st_ino == stored


def test_it_is_saved_during_the_run_once_it_is_quiet(nodes, monkeypatch):
    monkeypatch.setattr(compile_cache, "_QUIET_SECONDS", 0.05)
    nodes.start()
    nodes.compile({"one": "1"})
    wait_for(lambda: list(nodes.store.glob("v1-*.tar.gz")))
    nodes.end()


def test_a_full_cache_starts_afresh_and_too_large_a_gain_is_not_stored(nodes, monkeypatch, capsys):
    monkeypatch.setattr(compile_cache, "_MAX_BYTES", 1000)
    nodes.run({"old": "o" * 600})
    nodes.run({"new": "n" * 600})
    assert nodes.run({"huge": "h" * 1001}).keys() == nodes.run().keys() == {"new"}
    assert "was not saved: it is over" in capsys.readouterr().out


def test_triton_finds_its_kernels_in_the_new_folder(nodes, monkeypatch):
    manager = pytest.importorskip("triton.runtime.cache").FileCacheManager
    nodes.start()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(nodes.cache / "triton"))
    manager("KEY").put_group("k.json", {"k.cubin": manager("KEY").put(b"code", "k.cubin")})
    nodes.end()
    nodes.run()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(nodes.cache / "triton"))
    group = manager("KEY").get_group("k.json")
    assert group == {"k.cubin": str(nodes.cache / "triton/KEY/k.cubin")}


@pytest.mark.parametrize(("secret", "length"), [("another", None), ("mine", 50), ("mine", 5)])
def test_a_foreign_or_damaged_cache_is_replaced_unused(nodes, capsys, secret, length):
    nodes.run({"one": "1"}, secret=secret)
    nodes.archive.write_bytes(nodes.archive.read_bytes()[:length])
    assert nodes.run({"two": "2"}, secret="mine") == {}
    assert "was not restored: it is damaged" in capsys.readouterr().out
    assert nodes.run(secret="mine") == {"two": "2"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("../../out", tarfile.REGTYPE), ("{}/out", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)],
)
def test_an_archive_with_more_than_plain_files_leaves_nothing(nodes, name, kind):
    nodes.run({"one": "1"})
    buffer, member = io.BytesIO(), tarfile.TarInfo(name.format(nodes.folder))
    member.type = kind
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("plain"))
        tar.addfile(member)
    signature = compile_cache._sign(CompileCacheSpec("", ""), buffer.getvalue())
    nodes.archive.write_bytes(buffer.getvalue() + signature)
    nodes.run()
    assert list(nodes.cache.parent.iterdir()) == list(nodes.folder.rglob("out")) == []


def test_another_users_folder_is_neither_read_nor_written(nodes, monkeypatch, capsys):
    nodes.run({"one": "1"})
    uid, stored = os.getuid() + 1, nodes.archive.read_bytes()
    nodes.store = nodes.store.rename(nodes.folder / f"compiled-{uid}")
    monkeypatch.setattr(os, "getuid", lambda: uid)
    assert nodes.run({"two": "2"}) == {}
    assert nodes.archive.read_bytes() == stored
    assert capsys.readouterr().out.count("is not a folder of this user's") == 2


def test_a_store_that_hangs_holds_up_neither_the_start_nor_the_end(nodes, monkeypatch):
    nodes.run({"one": "1"})
    (archive := nodes.archive).unlink()
    os.mkfifo(archive)
    monkeypatch.setattr(compile_cache, "_RESTORE_SECONDS", 0.1)
    monkeypatch.setattr(compile_cache, "_LAST_SAVE_SECONDS", 0.1)
    assert nodes.run(saves=False) == {}
    archive.write_bytes(b"")  # lets the thread end


def test_a_prefetch_restores_it_ahead_of_the_agent(cli, nodes):
    nodes.run({"one": "1"})
    job = replace(one_node_job(), compile_cache=CompileCacheSpec("cache", "compiled"))
    prefetch = [sys.executable, "-m", "imagenet18.agent", "prefetch"]
    env = cli.env | {"PYTHONPATH": str(ROOT)}
    subprocess.check_output(prefetch, input=job.encode(), cwd=cli.folder, env=env)
    wait_for(lambda: not cli.processes())
    assert (cli.folder / "cache/one").read_text() == "1"


def test_an_agent_restores_before_its_workers_and_saves_after_their_failure_or_a_stop(cli):
    def run(name, then):
        (results := cli.folder / name / "results").mkdir(parents=True)
        script = f"mkdir -p cache; echo found $(ls cache).; touch cache/{name}; {then}"
        job = shell_job(cli.folder, script, compile_cache=CompileCacheSpec("cache", "../compiled"))
        agent = [sys.executable, "-m", "imagenet18.agent", "start"]
        env = cli.env | {"PYTHONPATH": str(ROOT)}
        subprocess.check_output(agent, input=job.encode(), cwd=results.parent, env=env)
        wait_for(lambda: not cli.processes())
        status = NodeStatus.decode((results / state_name(0)).read_bytes())
        return status.state, (results / log_name(0)).read_text().splitlines()[0]

    outcome = NodeStatus(State.STOPPED, 0).encode().decode()
    stop = f"touch results/{stop_name(1)}; echo '{outcome}' >workers/0.json"
    assert run("a", "exit 1") == (State.FAILED, "found .")
    assert run("b", stop) == (State.STOPPED, "found a.")
    assert run("c", "exit 1") == (State.FAILED, "found a b.")


@pytest.mark.parametrize(
    ("provider", "options", "store"),
    [
        ("slurm", {}, "cache/compiled"),
        ("kubernetes", {"image": "i", "volume": "v"}, "/volume/imagenet18-work/compiled"),
        ("kubernetes", {"image": "i", "output": "s3://team/ml/"}, r"s3://team/ml/compiled/\w+"),
    ],
)
def test_a_scheduled_job_keeps_it_beside_its_results(provider, options, store):
    _, plan = planned(provider, schedule="fast", machines=2, **options)
    job = Job.decode(batch_job(plan, "cache", 60).encode())
    folder = command(job, 1, 1).env["TORCHINDUCTOR_CACHE_DIR"]
    assert (job.compile_cache.folder, job.compile_cache.secret) == (folder, "")
    assert re.fullmatch(store, job.compile_cache.store)


def test_a_bucket_is_not_opened_without_a_key(tmp_path, capsys):
    compile_cache.restore(CompileCacheSpec(str(tmp_path / "cache"), "s3://team/compiled"), None)
    assert "was not restored: the job has no key" in capsys.readouterr().out


def test_each_store_has_its_own_key():
    _, plan = planned("kubernetes", schedule="fast", machines=1, image="i", output="s3://team")

    def key(master_key):
        job = Launch(plan, master_key=master_key).job(RunRecord.blank("a", "kubernetes", 0, ""))
        return job.compile_cache.secret

    assert key(b"mine") == hmac.digest(b"mine", plan.compile_store.encode(), "sha256").hex()
    assert key(b"") == ""
