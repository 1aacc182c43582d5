"""What every provider must do, through the command line. A new provider needs a fixture here."""

import ast
import base64
import os
import re
import shutil
import signal
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from imagenet18.providers import PROVIDERS
from imagenet18.runs.run import read_record
from tests.support.cli import ROOT, Cli, read_events, wait_for
from tests.support.datasets import TINY_SCHEDULE, write_files
from tests.support.script import CODE, saved
from tests.support.trainer import assert_identical, weights

SECRET = "hunter2-3f9a7c1e"
AWKWARD = "a b '$(touch pwned)' $$ é"


@dataclass
class Fleet:
    """Two nodes of one provider."""

    options: list
    kill_node: object = None
    stored: object = list  # all that the provider keeps outside the state folder, as bytes
    leftovers: object = list


def kill_all(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def local_fleet(cli):
    def kill_node():
        kill_all([cli.pid("imagenet-2", 0, "agent.lock")])

    return Fleet(["--provider", "local"], kill_node, leftovers=cli.processes)


@pytest.fixture
def ssh_fleet(hosts):
    both = hosts.add(), hosts.add()

    def stored():
        return [path.read_bytes() for path in hosts.folder.rglob("*") if is_plain_file(path)]

    return Fleet(
        hosts.options(*(host.name for host in both))[2:],  # --hosts alone means ssh
        lambda: kill_all(both[0].processes("imagenet18.agent") + both[0].processes("train.py")),
        stored,
        lambda: [pid for host in both for pid in host.processes("imagenet18.agent")],
    )


@pytest.fixture
def aws_fleet(cloud):
    def stored():
        s3, bucket = cloud.moto("s3"), f"imagenet18-{cloud.account}-us-east-1"
        objects = [s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in cloud.stored()]
        instances = cloud.ec2.instances.values()
        return objects + [base64.b64decode(each.request["UserData"]) for each in instances]

    return Fleet(
        ["--instance-type", "g4dn.xlarge", "--max-cost", 5],
        lambda: cloud.ec2.end(cloud.ec2.alive()[0], "Server.InternalError"),
        stored,
        cloud.leftovers,
    )


@pytest.fixture
def slurm_fleet(cli, slurm):
    work = cli.folder / "imagenet18-work"
    return Fleet(
        ["--provider", "slurm"],
        lambda: slurm.kill_node(cli.json("status")["nodes"][1]["host"]),
        lambda: [path.read_bytes() for path in work.rglob("*") if is_plain_file(path)],
        lambda: slurm.run("squeue", "-h").split(),
    )


@pytest.fixture
def kubernetes_fleet(cli, kubernetes):
    def kill_node():
        pod = cli.json("status")["nodes"][1]["host"]
        kubernetes.kubectl("delete", "pod", pod, "--force", "--grace-period=0")

    def stored():
        objects = kubernetes.kubectl("get", "jobs,pods,configmaps", "-o", "json").encode()
        return [
            objects,
            *(p.read_bytes() for p in kubernetes.volume.rglob("*") if is_plain_file(p)),
        ]

    return Fleet([*kubernetes.options, "--no-gpu"], kill_node, stored, kubernetes.leftovers)


@pytest.fixture
def queue_fleet(cli):
    """A provider that the product lacks, added as one file and one line."""
    for folder in ("imagenet18", "training", "schedules", "setup_scripts"):
        shutil.copytree(ROOT / folder, cli.folder / folder)
    table = cli.folder / "imagenet18/providers/__init__.py"
    shutil.copy(ROOT / "tests/support/queue_provider.py", table.with_name("queue.py"))
    line = '    "queue": "queue:QueueProvider",\n'
    table.write_text(table.read_text().replace('    "local": ', f'{line}    "local": '))
    return Fleet(["--provider", "queue", "--lane", "slow"], leftovers=cli.processes)


@pytest.fixture
def fleet(request):
    return request.getfixturevalue(f"{request.param}_fleet")


def is_plain_file(path):
    return path.is_file() and not path.is_symlink()


def assert_no_secret(cli, fleet, *printed):
    files = [path.read_bytes() for path in cli.home.rglob("*") if is_plain_file(path)]
    with tarfile.open(next(cli.home.glob("runs/*/code.tar.gz"))) as tar:
        files += [tar.extractfile(member).read() for member in tar]
    for content in [*files, *fleet.stored(), *(text.encode() for text in printed)]:
        assert SECRET.encode() not in content


def each_provider(*more, quick=()):
    def marks(name):
        return [] if name in quick else [pytest.mark.slow]

    params = [pytest.param(name, marks=marks(name)) for name in (*PROVIDERS, *more)]
    return pytest.mark.parametrize("fleet", params, indirect=True)


@each_provider("queue", quick=["local"])
def test_a_script_is_planned_run_stopped_resumed_and_removed(cli, fleet):
    shutil.copytree(CODE, code := cli.folder / "code")
    (code / ".env").write_text(f"TOKEN={SECRET}")
    (cli.folder / "set/deep").mkdir(parents=True)
    (cli.folder / "set/deep/a.csv").write_text("1,2")
    cli.env["TOKEN"] = SECRET
    options = [*fleet.options, "--machines", 2, "--code", "code", "--script", "count.py"]
    options += ["--data", "set", "--env", f"GREETING={AWKWARD}", "--secret", "TOKEN"]

    planned = cli("launch", *options, "--dry-run", "--json").stdout
    assert cli.json("doctor", *options)["ok"]
    assert not cli.home.exists()
    launched = cli("launch", *options, "--yes", "--detach", "--", "forever", AWKWARD)
    wait_for(
        lambda: cli("logs", "--all").stdout.count("counting from 0 in attempt 1 ***") == 2, pause=1
    )
    lines = [Path(f"/proc/{pid}/cmdline") for pid in os.listdir("/proc") if pid.isdigit()]  # noqa: PTH208
    for line in lines:
        with suppress(OSError):
            assert SECRET.encode() not in line.read_bytes()
    assert cli.json("status")["state"] == "running"

    stopped = cli.json("stop")
    assert (stopped["state"], stopped["released"]) == ("stopped", True)
    first = [saved(stopped, rank) for rank in (0, 1)]
    for state in first:
        assert state["saved"]
        assert (state["argv"], state["data"]) == (["forever", AWKWARD], {"deep/a.csv": "1,2"})
        assert state["env"] == {"GREETING": AWKWARD, "NCCL_RINGS": "0 1 | 1 0"}

    (code / "count.py").write_text("raise SystemExit('this was written after the launch')")
    status = cli.json("resume", "--yes", "--", "once")
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    for rank, before in enumerate(first):
        after = saved(status, rank)
        assert (after["count"], after["attempt"]) == (before["count"], 2)
        assert (after["found"], after["version"]) == (["0.json", "1.json"], "as launched")
    assert_no_secret(cli, fleet, planned, launched.stderr, cli("logs", "--all").stdout)

    cli("down")
    assert saved(status)["attempt"] == 2
    cli("down", "--purge", "--yes")
    assert cli.json("ls") == {"runs": []}
    wait_for(lambda: not fleet.leftovers(), 30)
    assert not list(cli.folder.rglob("pwned"))


@each_provider()
def test_links_clashing_names_and_a_file_that_became_a_folder_last_through_attempts(cli, fleet):
    script = """
import os, pathlib, time
os.chdir(os.environ["IMAGENET18_RESULTS"])
rank, attempt, Path = os.environ["RANK"], os.environ["IMAGENET18_ATTEMPT"], pathlib.Path
if attempt == "1":
    Path("own").write_text(rank)
if (rank, attempt) == ("0", "1"):
    Path("step-1").mkdir()
    Path("step-1/weights").write_text("1")
    Path("latest").symlink_to(Path("step-1").absolute())
    Path("turns").write_text("a file")
if (rank, attempt) == ("0", "2"):
    Path("own").write_text("0 again")
    Path("turns").unlink()
    Path("turns").mkdir()
    Path("turns/inside").write_text("a folder")
if attempt == "3":
    seen = [Path(name).read_text() for name in ("own", "latest/weights", "turns/inside")]
    Path(f"seen-{rank}").write_text(", ".join([*seen, Path("latest").readlink().name]))
else:
    print("wrote in attempt", attempt)
    time.sleep(999)
"""
    (cli.folder / "s.py").write_text(script)
    launch = ["launch", *fleet.options, "--machines", 2, "--script", "s.py"]
    for attempt, command in enumerate([launch, ["resume"]], 1):
        cli(*command, "--yes", "--detach")
        line = f"wrote in attempt {attempt}"
        wait_for(lambda line=line: cli("logs", "--all").stdout.count(line) == 2, pause=1)
        cli("stop")
    results = Path(cli.json("resume", "--yes")["results"])
    assert (results / "seen-0").read_text() == "0 again, 1, a folder, step-1"
    assert (results / "seen-1").read_text() == "1, 1, a folder, step-1"
    assert (results / "latest").readlink() == Path("step-1")
    assert [path.read_text() for path in results.parent.glob("results-replaced/*/*")] == ["a file"]
    cli("down")


@each_provider()
def test_the_example_survives_a_killed_node(cli, fleet):
    cli.env["TOKEN"] = SECRET
    example = ["--code", ROOT / "examples/resumable", "--script", "train.py", "--secret", "TOKEN"]
    launch = ["launch", *fleet.options, "--machines", 2, *example, "--yes"]
    command = cli.spawn(*launch, "--", "--steps", 10**6, "--save-every", 20)
    said = []

    def read_until(text):
        for line in command.stdout:
            said.append(line)
            if text in line:
                return line
        raise AssertionError("".join(said))

    read_until("step 20:")
    wait_for(lambda: list(Path(cli("fetch").stdout.strip()).glob("results/checkpoint.pt")))
    fleet.kill_node()
    read_until("Restart 1 of 3")
    resumed = int(read_until("Resuming after step").split()[-1])
    status = cli.json("stop")
    said.append(command.communicate()[0])
    assert (status["state"], status["attempt"]) == ("stopped", 2)
    assert torch.load(Path(status["results"], "checkpoint.pt"))["step"] > resumed >= 20
    assert_no_secret(cli, fleet, *said)
    wait_for(lambda: not fleet.leftovers(), 30)


CRASHING_MODEL = """
import itertools, os, sys
from torch import nn

def build(classes):
    passes = itertools.count()

    def crash(*_):
        is_doomed = os.environ.get("CRASH") == os.environ.get("RANK", "")
        if is_doomed and next(passes) == 14 and "--auto-resume" not in sys.argv:
            os.kill(os.getpid(), 9)

    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))
    model.register_forward_hook(crash)
    return model
"""


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, colours):
    """The arguments of a training, and the weights that it ends with when nothing goes wrong."""
    here = Cli(folder := tmp_path_factory.mktemp("unbroken"))
    write_files(folder, {"code/net.py": CRASHING_MODEL, "s.yaml": TINY_SCHEDULE})
    here("data", "prepare", colours, "pack", "--schedule", "s.yaml")
    training = ["--machines", 2, "--data", folder / "pack", "--schedule", folder / "s.yaml"]
    training += ["--epochs", 6, "--code", folder / "code"]
    training += ["--", "--arch", "net:build", "--device", "cpu"]
    status = here.json("launch", "--provider", "local", *training)
    return training, weights(Path(status["dir"], "final.pt"))


@each_provider()
def test_a_detached_training_survives_a_crashed_rank_bit_for_bit(cli, fleet, unbroken):
    training, expected = unbroken
    cli("launch", *fleet.options, "--yes", "--detach", "--env", "CRASH=1", *training)
    cli("status", "--watch")  # which only looks
    folder = Path(cli("fetch").stdout.strip())
    status = cli.json("status")
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    assert "rank 1, on node 1" in read_record(folder).attempts[0].error
    assert read_events(folder, "start")[1]["position"]["steps"] > 0
    assert_identical(expected, weights(folder / "final.pt"))
    cli("down")
    wait_for(lambda: not fleet.leftovers(), 30)


@each_provider()
def test_a_working_folder_comes_home_and_is_back_after_a_crash_and_after_down(cli, fleet):
    script = """
import os, pathlib, sys, time
rank, attempt, Path = os.environ["RANK"], os.environ["IMAGENET18_ATTEMPT"], pathlib.Path
deep = Path(*["猫" * 80] * 5, "caf\\udce9\\n")  # too long for a key in S3, and no UTF-8
if (rank, attempt) == ("0", "1"):
    deep.mkdir(parents=True)
    for path in (deep / "model", Path("config"), Path(os.environ["IMAGENET18_RESULTS"], "score")):
        path.write_text("new")
    Path("latest").symlink_to(deep)
    for path in (Path("../out/results/tool"), Path(".cache/weights")):
        path.parent.mkdir(parents=True)
        path.write_text("new")
    Path("../out/results/tool").chmod(0o755)
    Path("best").symlink_to(".cache/weights")
    sys.exit("it crashes")
if attempt != "1":
    seen = [Path(name).read_text() for name in ("latest/model", "config")]
    assert Path("best").read_text() == Path("../out/results/tool").read_text() == "new"
    assert os.stat("../out/results/tool").st_mode & 0o100
    seen.append(Path(os.environ["IMAGENET18_RESULTS"], "score").read_text())
    print(f"attempt {attempt} sees", *seen)
time.sleep(999 * (attempt != "3"))
"""
    write_files(cli.folder / "code", {"s.py": script, "config": "old"})
    options = ["--machines", 2, "--code", "code", "--script", "s.py", "--yes", "--detach"]
    cli("launch", *fleet.options, *options)
    wait_for(lambda: cli("logs", "--all").stdout.count("attempt 2 sees new new new") == 2, pause=1)
    results = Path(cli.json("stop")["results"])
    expected = ["best", "config", "latest", "out", "score", "猫" * 80]
    assert sorted(path.name for path in results.iterdir()) == expected
    for name in ("latest/model", "best", "out/results/tool"):
        assert (results / name).read_text() == "new"
    assert (results / "out/results/tool").stat().st_mode & 0o100
    cli("down")
    cli("resume", "--yes")
    assert cli("logs", "--all").stdout.count("attempt 3 sees new new new") == 2
    cli("down")
    assert sorted(path.name for path in results.iterdir()) == expected


def test_a_job_waits_in_a_queue_with_its_reason(cli, queue_fleet):
    cli.home.mkdir()
    (cli.home / "hold").touch()
    script = ["--code", CODE, "--script", "count.py", "--detach", "--", "once"]
    status = cli.json("launch", *queue_fleet.options, *script)
    assert (status["state"], status["reason"]) == ("queued", "lane slow is busy")
    assert "lane slow is busy" in cli("status").stdout
    (cli.home / "hold").unlink()
    assert "counting from 0" in cli("status", "--watch").stderr
    assert (cli.json("status")["state"], cli.json("status")["reason"]) == ("succeeded", None)
    assert "--lane is for --provider queue" in cli.error("launch", "--dry-run", "--lane", "x")


def test_no_code_outside_the_providers_names_one():

    def names_one(node):
        return isinstance(node, ast.Constant) and node.value in PROVIDERS

    found = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "imagenet18").rglob("*.py")
        if "providers" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.Dict | ast.MatchValue)
        and any(map(names_one, ast.walk(node)))
        if path.name != "app.py"  # whose table of commands has `ssh`
    ]
    assert found == []


def test_no_code_outside_the_providers_asks_what_kind_it_has():
    kinds = re.compile(r"\.scheduled\b|\b(Node|Remote|Scheduler)Provider\b")
    paths = [path for path in (ROOT / "imagenet18").rglob("*.py") if "providers" not in path.parts]
    assert [path for path in paths if kinds.search(path.read_text())] == []
