"""Whole runs through the local provider: real agents, real launchers, real workers."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from imagenet18.agent import peers
from imagenet18.formats.attempts import conclude
from imagenet18.formats.states import Failure, NodeStatus
from tests.rig.sandbox import free_port
from tests.support import script
from tests.support.cli import read_events, wait_for
from tests.support.datasets import make_dataset, shared

PHOTO_SCHEDULE = """
trainer: {init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 32, bs: 4, trndir: -sz/160}
  - {ep: [0, 4], lr: [0.01, 0.02]}
  - {ep: 1, bs: 8, keep_dl: true}
  - {ep: 2, sz: 40, bs: 8}
  - {ep: 3, sz: 48, bs: 8, min_scale: 0.5, rect_val: true}
"""


def local(data, schedule, machines=2):
    where = ["--provider", "local", "--machines", machines]
    return ["launch", *where, "--max-restarts", 0, "--data", data, "--schedule", schedule]


def test_two_nodes_train_and_the_model_comes_home(cli, colours, tiny):
    status = cli.json(*local(colours, tiny))
    assert [node["state"] for node in status["nodes"]] == ["succeeded"] * 2
    results = Path(status["dir"])
    assert (read_events(results, "start")[0]["world"], status["val_images"]) == (2, 7)
    assert torch.load(results / "final.pt")["model"]["fc.weight"].shape == (3, 1024)


@pytest.mark.slow
def test_two_nodes_train_resnet50_in_fp16_on_photographs_while_tail_follows(cli):
    photos = sorted(shared("data/imagenet-200/validation").iterdir())
    for split, chosen in (("train", photos[:16]), ("validation", photos[:5])):
        for folder in chosen:
            shutil.copytree(folder, cli.folder / "photos" / split / folder.name)
    (cli.folder / "s.yaml").write_text(PHOTO_SCHEDULE)
    cli(*local("photos", "s.yaml"), "--detach", "--", "--fp16")
    followed = cli("tail").stdout

    status = cli.json("status")
    assert (status["state"], status["epoch"], status["val_images"]) == ("succeeded", 3, 5)
    assert followed == cli("logs").stdout
    assert "Training resnet50 in fp16" in followed
    assert [line[:4] for line in followed.splitlines() if line[:2] == "~~"][1:] == [
        f"~~{epoch}\t" for epoch in range(4)
    ]
    assert followed.count("resized on the fly") == 1
    results = Path(status["dir"])
    phases = [(e["size"], e["batch"], e["keep_dl"]) for e in read_events(results, "phase")]
    assert phases == [(32, 4, False), (32, 8, True), (40, 8, False), (48, 8, False)]
    assert [e["validation"]["rect"] for e in read_events(results, "epoch")][2:] == [False, True]
    assert {path.stem for path in results.glob("*.pt")} == {
        *("best", "last", "previous", "final"),
        *("phase-0-32px", "phase-1-32px", "phase-2-40px", "phase-3-48px"),
    }
    model = torch.load(results / "final.pt", weights_only=True)["model"]
    assert (model["fc.weight"].shape, model["fc.weight"].dtype) == ((16, 2048), torch.float32)


@pytest.mark.slow
def test_a_run_learns_keeps_awkward_text_and_can_be_scored_and_replayed(cli, tiny_resnet):
    name = "it's $(touch pwned) [red] $$"
    data = make_dataset(cli.folder / name, train=72)
    # Reserved as an agent does it: to bind 29500 outright would break a run of another test.
    other_run, listener = peers.listen(script.one_node_job())
    with listener:
        status = cli.json(*local(data, tiny_resnet, machines=1), "--name", name, "--epochs", 4)
    results = Path(status["dir"])
    assert (status["run"], status["state"], status["epoch"]) == (f"{name}-1", "succeeded", 3)
    assert read_events(results, "start")[0]["name"] == f"{name}-1"
    assert f"--master_port={other_run.master_port}" not in (results / "task-0.cmd").read_text()
    assert f"{name}-1" in cli("ls").stdout
    assert cli("logs", "-n", 1).stdout == "Training ended: completed\n"
    assert cli.json("launch", "--dry-run", "--machines", 1, "--name", name)["run"] == f"{name}-1.2"
    best = max(event["top1_hits"] for event in read_events(results, "epoch"))
    assert cli.json("eval")["top1_hits"] == best >= 5

    # Replay on a new port, since another test may have taken the run's port by now.
    task = results / "task-0.cmd"
    task.write_text(re.sub(r"(?<=--master_port=)\d+", str(free_port()), task.read_text()))
    subprocess.run([task], env=cli.env, check=True)
    replayed = cli.node_folder(f"{name}-1", 0) / "results"
    assert len(read_events(replayed, "end")) == 2
    first, second = (torch.load(folder / "final.pt")["model"] for folder in (results, replayed))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert not list(cli.folder.rglob("pwned"))


@pytest.mark.slow
def test_ctrl_c_leaves_it_running_and_stop_leaves_no_process(cli):
    arguments = script.local(2)
    launch = cli.spawn(*arguments)
    script.wait_until_counting(cli, 2)
    launch.send_signal(signal.SIGINT)
    assert "imagenet18 stop imagenet-2" in launch.communicate()[0]
    assert launch.returncode == 130
    assert cli.json("status")["state"] == "running"
    assert "imagenet-2 is still live" in cli.error(*arguments)

    cli("stop")
    status = cli.json("status")
    assert [node["state"] for node in status["nodes"]] == ["stopped", "stopped"]
    assert script.saved(status)["saved"]
    wait_for(lambda: not cli.processes(), 2)
    assert "already ended" in cli("stop").stderr


def test_a_rank_that_dies_before_joining_stops_all_and_is_named(cli):
    launch = cli.spawn(*script.local(2, "--max-restarts", 0))
    os.kill(cli.pid("imagenet-2", 1, "workers/1.lock"), signal.SIGKILL)
    output = launch.communicate(timeout=120)[0]
    assert launch.returncode == 1
    assert "rank 1, on node 1: it " in output
    assert "without raising an error" in output
    wait_for(lambda: not cli.processes(), 2)


@pytest.mark.slow
def test_the_user_sees_the_error_of_the_rank_that_failed(cli, tiny):
    data = make_dataset(cli.folder / "data")
    damaged = data / "val/red/005.jpg"  # the last image, which falls to rank 1
    damaged.write_bytes(damaged.read_bytes()[:-300])
    message = cli.error(*local(data, tiny), status=1)
    assert f"rank 1, on node 1: {damaged}" in message
    assert "peer" not in message
    assert cli.json("status")["state"] == "failed"


@pytest.mark.parametrize(
    ("val_name", "trainer_flags", "expected"),
    [
        ("test", [], "no validation set"),
        ("val", ["--resume", "gone.pt"], "no file"),
        ("val", ["--resume", "tiny.yaml"], "no file of weights"),
    ],
)
def test_bad_input_starts_nothing(cli, tiny, val_name, trainer_flags, expected):
    data = make_dataset(cli.folder / "data", val_name=val_name)
    assert expected in cli.error(*local(data, tiny), "--", *trainer_flags)
    assert cli.json("ls") == {"runs": []}


@pytest.mark.parametrize(("alive", "status"), [(True, 2), (False, -signal.SIGKILL)])
def test_a_rank_that_starts_after_its_launcher_died_ends_itself(alive, status):
    with subprocess.Popen(["true"]) as ended:
        pid = os.getpid() if alive else ended.pid
    env = os.environ | {"IMAGENET18_LAUNCHER_PID": str(pid)}
    argv = [sys.executable, "-m", "training", "--no-such-flag"]
    assert subprocess.run(argv, env=env, capture_output=True).returncode == status


@pytest.mark.slow
def test_a_killed_agent_takes_its_workers_with_it(cli):
    cli(*script.local(2, "--detach"))
    cli.pid("imagenet-2", 1, "workers/1.lock")
    os.kill(cli.pid("imagenet-2", 1, "agent.lock"), signal.SIGKILL)
    wait_for(lambda: not cli.processes(), 60)
    wait_for(lambda: cli.json("status")["state"] == "lost", 20)
    assert "node 1: its agent was killed" in cli.json("status")["error"]


def test_the_root_cause_beats_an_earlier_echo():
    echo = NodeStatus("failed", 1, Failure("Connection reset", 1, rank=0, secondary=True))
    cause = NodeStatus("failed", 2, Failure("out of memory", 2, rank=9))
    assert conclude([echo, cause]).error == "rank 9, on node 1: out of memory"
