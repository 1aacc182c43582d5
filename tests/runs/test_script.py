"""A user's own code on local nodes. tests/providers/test_contract.py covers every provider."""

import shutil
from pathlib import Path

import pytest

from tests.support.cli import wait_for
from tests.support.datasets import write_files
from tests.support.script import local, saved, wait_until_counting
from tests.support.wheels import make_wheel


@pytest.mark.slow
def test_a_failing_script_is_quoted_and_restarted_only_while_it_makes_progress(cli):
    write_files(cli.folder, {"bad.py": "import os\nraise ValueError(f'no {os.environ[\"KEY\"]}')"})
    cli.env |= {"KEY": "hunter2", "REAL_LAUNCHER": "1"}
    launch = ["launch", "--provider", "local", "--script", "bad.py", "--secret", "KEY"]
    message = (command := cli.spawn(*launch)).communicate()[0]
    assert command.returncode == 1
    assert "ChildFailedError" not in message
    assert "rank 0, on node 0: the script exited with status 1" in message
    assert "ValueError: no ***" in message
    assert ("Restart 1 of 3" in message, "Restart 2" in message) == (True, False)
    assert "ran a script" in cli.error("export")
    cli("report")
    assert "--script bad.py" in (cli.folder / "report.html").read_text()


@pytest.mark.slow
def test_a_deadline_gives_the_script_time_to_save(cli):
    (cli.folder / "one.txt").write_text("a file")
    status = cli.json(*local(1, "--max-hours", 24 / 3600, "--data", "one.txt"), status=1)
    assert (status["state"], "--max-hours" in status["error"]) == ("stopped", True)
    assert (saved(status)["saved"], saved(status)["data"]) == (True, {"one.txt": "a file"})


@pytest.mark.slow
def test_two_nodes_files_of_one_name_both_come_home_and_no_child_is_left(cli):
    script = """
import os, pathlib, subprocess
child = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; sleep 999"], stdout=subprocess.PIPE)
child.stdout.readline()
pathlib.Path(os.environ["IMAGENET18_RESULTS"], "run.json").write_text(os.environ["RANK"])
"""
    write_files(cli.folder, {"s.py": script})
    status = cli.json("launch", "--provider", "local", "--machines", 2, "--script", "s.py")
    folders = ("results", "results-node-1")
    assert [Path(status["dir"], name, "run.json").read_text() for name in folders] == ["0", "1"]
    wait_for(lambda: not cli.processes(), 5)


@pytest.mark.slow
def test_a_save_that_crashes_is_reported_and_a_resume_stores_no_secret(cli):
    script = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
print(sys.argv[1:], "in attempt 1")
time.sleep(999)
"""
    write_files(cli.folder, {"s.py": script})
    cli.env["KEY"] = "hunter2-hunter2"
    cli.env["REAL_LAUNCHER"] = "1"
    flags = ["--log", "--n", "1", "--", "-m"]  # torch's launcher has flags that start alike
    launch = ["launch", "--provider", "local", "--script", "s.py", "--secret", "KEY", "--detach"]
    cli(*launch, "--", *flags)
    wait_until_counting(cli)
    assert str(flags) in cli("logs").stdout
    stopped = cli("stop")
    assert "rank 0 exited with status 1, and may not have saved" in stopped.stdout + stopped.stderr
    assert "holds the value of --secret KEY" in cli.error("resume", "--", cli.env["KEY"])


@pytest.mark.slow
def test_the_users_model_gets_its_variables_and_its_errors_show_no_secret(cli, colours, tiny):
    model = """
import os
from torch import nn
def build(classes):
    key, fails_in = os.environ["KEY"], os.environ["FAILS_IN"]
    if fails_in == "check" or "RANK" in os.environ:
        raise ValueError(f"refused {key!r}")
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))
"""
    write_files(cli.folder, {"mine/net.py": model})
    cli.env["KEY"] = "hunter2\\hunter2"
    launch = ["launch", "--provider", "local", "--data", colours, "--schedule", tiny]
    launch += ["--code", "mine", "--secret", "KEY", "--max-restarts", 0]
    for place in ("check", "training"):
        command = cli.spawn(*launch, "--env", f"FAILS_IN={place}", "--", "--arch", "net:build")
        message = command.communicate()[0]
        assert ("refused '***'" in message, "hunter2" in message) == (True, False), message
    assert cli.json("status")["state"] == "failed"
    files = [path for path in cli.home.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


@pytest.mark.slow
def test_pip_installs_what_is_missing_and_leaves_the_nodes_python_alone(cli):
    make_wheel(cli.folder / "wheels", "upper", "lower", "torch")
    make_wheel(cli.folder / "wheels", "lower")
    requirements = f"--no-index\n--find-links {cli.folder}/wheels\nupper"
    write_files(cli.folder, {"s.py": "import upper, lower", "r.txt": requirements})
    status = cli.json("launch", "--provider", "local", "--script", "s.py", "--pip", "-r r.txt")
    assert status["state"] == "succeeded"
    installed = (cli.node_folder("imagenet-1", 0) / "pip").glob("*.dist-info")
    assert sorted(path.name for path in installed) == ["lower-1.dist-info", "upper-1.dist-info"]


@pytest.mark.slow
def test_the_trainer_builds_the_users_model_and_no_weights_import_it(cli, colours, tiny_resnet):
    model = """
import os, pathlib
from torch import nn
pathlib.Path(os.environ["HOME"], "imported").touch()
def Tiny(classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, classes))
"""
    write_files(cli.folder, {"mine/nets/small.py": model})
    launch = ["launch", "--provider", "local", "--data", colours, "--schedule", tiny_resnet]
    arch = ["--arch", "nets.small:Tiny"]
    assert "add --code DIR" in cli.error(*launch, "--", *arch)
    assert "no module nets.big" in cli.error(
        *launch, "--code", "mine", "--", "--arch", "nets.big:f"
    )
    status = cli.json(*launch, "--code", "mine", "--", *arch)
    best = Path(status["dir"], "best.pt")

    (cli.folder / "imported").unlink()
    cli.env["PYTHONPATH"] += f":{cli.folder}/mine"
    assert "not imported unasked" in cli.error("eval", best, "--data", colours)
    assert not (cli.folder / "imported").exists()
    scores = cli.json("eval", best, "--data", colours, "--code", "mine", *arch)
    shutil.rmtree(cli.folder / "mine")
    assert cli.json("eval")["top1"] == scores["top1"] == status["best_top1"]
