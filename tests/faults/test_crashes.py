"""Crashes, hangs, open ports, and messages that did not help."""

import os
import resource
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from imagenet18.errors import UsageError
from imagenet18.recipe.parser import parse_schedule
from tests.support.cli import wait_for
from tests.support.datasets import make_dataset
from tests.support.release import install_released_run
from tests.support.script import local, saved, wait_until_counting

LOOPBACK = "0100007F"


def listening(pids):
    """Returns the address and port of each TCP socket that these processes listen on."""
    inodes = set()
    for descriptor in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            inodes.add(str(descriptor.readlink()))
    tables = [
        path.read_text() for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()
    ]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes]
    return sorted((address, int(port, 16)) for address, port in found)


@pytest.mark.slow
def test_a_local_run_listens_on_loopback_only_outlasts_a_flood_and_resumes_at_once(cli):
    cli.env["REAL_LAUNCHER"] = "1"
    cli(*local(1, "--detach"))
    wait_until_counting(cli)
    (address, port), agent = listening(cli.processes())
    assert (address, agent) == (LOOPBACK, (LOOPBACK, port + 1))

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as idle:
        for _ in range(1200):
            idle.enter_context(socket.create_connection(("127.0.0.1", port + 1)))
        assert cli.json("status")["state"] == "running"

    cli.end_leftovers()
    status = cli.json("resume", "--", "once")
    assert (status["state"], saved(status)["attempt"]) == ("succeeded", 2)


def test_a_fifo_among_the_images_is_named(cli):
    os.mkfifo(make_dataset(cli.folder / "data", 6, 3) / "train/red/p.jpg")
    assert "p.jpg: not a regular file" in cli.error("data", "check", "data")


def test_a_closed_stdout_and_an_event_without_a_kind_are_no_errors(cli):
    run = install_released_run(cli)
    with (run / "events.jsonl").open("a") as events:
        events.write('{"version":1}\n[]\n{"version":1,"kind":"step"}\n')
    argv = ["sh", "-c", '"$@" status >&-', "sh", *cli.program]
    done = subprocess.run(argv, env=cli.env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    cli("report")
    assert len((cli.folder / "report.tsv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[{{'ep': 0x{'f' * 5000}}}]", "far too large"),
        ("[{ep: [1, 2, 3]}]", r"ep cannot be \['1', '2', '3'\]"),
        ("phases:\n  - ep: 0\n\t  sz: 8\n    bs: 8", "line 3 is indented with a tab"),
    ],
    ids=["a huge number", "a long list", "a tab"],
)
def test_a_bad_schedule_is_explained(text, expected):
    with pytest.raises(UsageError, match=expected):
        parse_schedule(text, "s.yaml")


def test_bad_paths_and_numbers_are_named(cli, colours):
    (cli.folder / "file").touch()
    (cli.folder / "folder.pth").mkdir()
    install_released_run(cli)
    assert "--shard-images" in cli.error("data", "prepare", colours, "p", "--shard-images", 10**22)
    assert f"cannot write in {cli.folder}/file: it is a file" in cli.error(
        "data", "prepare", colours, "file"
    )
    assert "folder.pth is a folder" in cli.error("export", "-o", "folder.pth")
    assert "0.93 means 0.93%, not 93%" in cli("launch", "--dry-run", "--target-top5", 0.93).stdout


def test_a_small_lack_of_room_is_given_in_small_units(colours, tmp_path, monkeypatch):
    from training.packing.writer import Destination
    from training.tools.prepare import prepare

    monkeypatch.setattr(Destination, "free_bytes", lambda _: 4096)
    with pytest.raises(UsageError, match=r"about [1-9][\d.]* kB are needed .* has 4.1 kB free"):
        prepare(str(colours), str(tmp_path / "pack"), ["full"])


def test_a_damaged_best_checkpoint_points_to_the_last(tmp_path):
    from training.tools.models import export

    (tmp_path / "best.pt").write_text("damaged")
    with pytest.raises(UsageError, match="--last"):
        export(str(tmp_path / "best.pt"), str(tmp_path / "m.pth"))


def test_doctor_refuses_a_workdir_that_cannot_be_written(cli, hosts):
    doctor = ["doctor", *hosts.options(hosts.add().name), "--data", "demo", "--workdir", "/proc/x"]
    assert "cannot write /proc/x" in cli(*doctor, status=2).stdout


@pytest.mark.slow
def test_training_goes_on_when_the_upload_of_later_data_is_interrupted(cli, hosts, colours, tiny):
    host = hosts.add()
    tiny.write_text(tiny.read_text().replace("bs: 6", "bs: 6, trndir: -sz/20"))
    cli("data", "prepare", colours, "pack", "--schedule", tiny)
    (shard := cli.folder / "pack/train-full-00000.shard").unlink()
    os.mkfifo(shard)  # the upload of the second phase waits on it for ever
    launch = ["launch", *hosts.options(host.name), "--data", "pack", "--schedule", tiny]
    command = cli.spawn(*launch, "--epochs", 5000)
    wait_for(lambda: any('"step"' in path.read_text() for path in host.home.rglob("events.jsonl")))
    assert cli.json("status")["state"] == "running"
    host.drop_connections()
    command.send_signal(signal.SIGINT)
    assert "The run goes on" in command.communicate()[0]
    assert cli.json("status")["state"] == "running"
    assert Path(cli.json("stop")["dir"], "last.pt").exists()
