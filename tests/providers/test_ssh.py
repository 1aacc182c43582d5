"""The user's own hosts, each a real OpenSSH server."""

import re
import subprocess
from pathlib import Path

import paramiko
import pytest

from imagenet18.remote.hosts import cluster_addresses
from imagenet18.remote.paramiko_client import BufferedChannel
from tests.rig.sandbox import LOGIN, make_key
from tests.support.cli import wait_for
from tests.support.script import SCRIPT
from tests.support.trainer import assert_started_from_the_hub


@pytest.mark.slow
def test_hosts_behind_a_jump_train_from_a_cache_that_is_sent_once(cli, hosts, colours, tiny, hub):
    jump, first = hosts.add(), hosts.add()
    second = hosts.add(home=first.home)
    (cli.folder / ".ssh/config").write_text("Include work.d/*\n")
    (cli.folder / ".ssh/work.d").mkdir()
    (cli.folder / ".ssh/work.d/gpus").write_text(
        f"Host gpu-*\n HostName 127.0.0.1\n User {LOGIN}\n ProxyJump {jump.name}\n"
        f"Host gpu-a\n Port {first.port}\nHost gpu-b\n Port {second.port}\n"
    )
    tiny.write_text(tiny.read_text().replace("bs: 6", "bs: 6, trndir: -sz/20"))
    launch = [
        "launch",
        *hosts.options("gpu-a slots=1", "gpu-b"),
        "--data",
        colours,
        "--schedule",
        tiny,
    ]
    command = cli.spawn(*launch, "--", "--pretrained", hub, "--freeze-epochs", 1)
    wait_for(lambda: list(first.home.rglob("events.jsonl")) or command.poll() is not None)
    for host in (first, jump):
        host.drop_connections()
    output = command.communicate()[0]
    assert command.returncode == 0, output
    assert output.count("Sending") == 2  # the first phase's images and the rest, to one shared home
    assert output.count("\n  epoch 0 ") == output.count("\n  epoch 1 ") == 1
    results = Path(cli.json("status")["dir"])
    assert_started_from_the_hub(results)
    assert "GLOO_SOCKET_IFNAME=lo " in (results / "task-1.cmd").read_text()
    assert cli("ssh", "--node", 1, "--", "basename $PWD").stdout == "node-1\n"

    archive = next(first.home.rglob("*.tar.gz"))
    sent = archive.stat().st_ino
    assert "Sending" not in cli(*launch, "--detach").stderr
    cli("down", "--yes")
    assert [path.stat().st_ino for path in first.home.rglob("*.tar.gz")] == [sent]
    for host in (first, second):
        wait_for(lambda host=host: not host.processes("training"), 5)
        assert {call.split()[0] for call in host.calls} <= {"nvidia-smi"}


def test_a_small_read_empties_paramikos_buffer_and_loses_nothing():
    channel, sent = paramiko.Channel(1), bytes(range(256)) * 400
    reader = BufferedChannel(channel)
    reader.settimeout(0.01)
    channel.in_buffer.feed(sent)
    assert (reader.recv(4), len(channel.in_buffer)) == (sent[:4], 0)
    assert reader.recv(len(sent)) == sent[4:]
    with pytest.raises(TimeoutError):
        reader.recv(4)
    channel.in_buffer.feed(b"last")
    channel.in_buffer.close()
    assert [reader.recv(3) for _ in range(3)] == [b"las", b"t", b""]


def test_every_bad_host_is_reported_at_once(cli, hosts):
    good, unknown, changed = (
        hosts.add(kinds=("ed25519", "rsa")),
        hosts.add(known=False),
        hosts.add(known=False),
    )
    known = cli.folder / ".ssh/known_hosts"
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
    with known.open("a") as file:
        file.write(
            f"@cert-authority * {good.public_key}\nrubbish\n"
            f"[127.0.0.1]:{changed.port} {hosts.public_key}\n"
        )
    options = hosts.options(good.name, unknown.name, changed.name, "127.0.0.1:9")
    checks = cli.json("doctor", *options, "--data", "demo", status=2)["checks"]
    assert [check["level"] for check in checks] == ["ok", "failure", "failure", "failure"]
    for check, expected in zip(
        checks[1:], ["is unknown", "has changed", "cannot reach"], strict=True
    ):
        assert expected in check["detail"]
    assert "is unknown" in cli.error("launch", *options, "--data", "demo", "--yes")


def test_the_agent_serves_a_key_that_is_in_no_file(cli, hosts):
    doctor = ["doctor", *hosts.options(hosts.add().name), "--data", "demo"]
    key = (cli.folder / ".ssh/id_ed25519").rename(cli.folder / "hidden")
    make_key(cli.folder / ".ssh/id_ecdsa", "ecdsa")
    assert "accepted none of the keys" in cli(*doctor, status=2).stdout
    cli(*doctor, "--ssh-key", key)

    cli.env["SSH_AUTH_SOCK"] = str(socket := cli.folder / "a")
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(socket.exists)
            subprocess.run(["ssh-add", "-q", key], env=cli.env, check=True)
            cli(*doctor)
            assert "give --python" in cli(*doctor, "--python", "/no/python", status=2).stdout
        finally:
            agent.terminate()


def test_the_cluster_network_is_the_private_one_that_all_share():
    def node(number):
        interfaces = {
            "lo": "127.0.0.1/8",
            "docker0": f"172.17.0.{number}/16",
            "bridge": "192.168.9.1/24",
            "eth0": f"8.8.{number}.1/24",
            "ib0": f"10.0.0.{number}/24",
        }
        return {"kernel": number, "ssh_address": f"8.8.{number}.1", "interfaces": interfaces}

    nodes = [node(1), node(2)]
    assert cluster_addresses(nodes, None, None) == ["10.0.0.1", "10.0.0.2"]
    assert cluster_addresses(nodes, "8.8.1.1", None) == ["8.8.1.1", "8.8.2.1"]
    assert cluster_addresses(nodes, None, "eth0") == ["8.8.1.1", "8.8.2.1"]


@pytest.mark.slow
def test_a_run_whose_host_is_gone_moves_on_from_the_fetched_copy(cli, hosts):
    old, new = hosts.add(), hosts.add()
    cli("launch", *hosts.options(old.name), *SCRIPT, "--detach")
    wait_for(lambda: any("ranks/0.json" in p.read_text() for p in old.home.rglob("output-0.json")))
    cli("fetch")
    old.kill()
    (cli.folder / "new.txt").write_text(new.name)
    resume = ["resume", "--hosts", "new.txt", "--detach"]
    assert "if they are gone for good" in cli.error(*resume)
    assert "the run is ended" in cli.error("down", "--yes", status=1)
    assert "Any later work is lost" in cli.error(*resume)
    cli(*resume, "--yes")
    wait_for(lambda: re.search(r"from [1-9]\d* in attempt 2", cli("logs").stdout), pause=1)
