"""Whole runs on emulated instances, through the command line."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch

from tests.rig.cloud import USER, Refusal
from tests.support.aws import launch, published
from tests.support.cli import Cli, wait_for
from tests.support.script import rented
from tests.support.trainer import assert_started_from_the_hub


@pytest.mark.slow
def test_four_machines_train_and_leave_only_the_bucket_and_the_profile(
    cli, cloud, colours, tiny, hub
):
    importing = set()

    def hold_shards_until_the_trainer_runs(call, perform):
        if call.caller != USER and call.resource.endswith(".shard"):
            machine = cloud.ec2.instances[call.caller].sandbox
            wait_for(
                lambda: call.caller in importing or machine.processes("-u -m training"), pause=2
            )
            importing.add(call.caller)
        return perform()

    cloud.interfere = hold_shards_until_the_trainer_runs
    fine_tuning = ["--pretrained", hub, "--freeze-epochs", 1]
    done = cli(*launch(colours, tiny, 4, "--json", "--rings", "striped"), *fine_tuning)
    status = json.loads(done.stdout)
    assert (status["state"], status["val_images"], status["released"]) == ("succeeded", 7, True)
    assert (status["attempt"], len(importing)) == (1, 4)
    assert 0 < status["usd"] < 0.75 * 4 * 600 / 3600
    assert torch.load(Path(status["dir"], "final.pt"))["classes"] == ["blue", "green", "red"]
    assert cloud.leftovers() == []
    assert not list(Path(status["dir"]).glob(".ssh*"))
    assert "S3 will charge" in done.stderr
    assert 0 < done.stderr.find("Uploading the weights") < done.stderr.find("Renting")
    assert_started_from_the_hub(Path(status["dir"]))

    machines = {cloud.ec2.address(each): each for each in cloud.ec2.instances.values()}
    assert [machines[node["host"]].number for node in status["nodes"]] == [0, 2, 1, 3]
    calls = "\n".join(next(iter(machines.values())).sandbox.calls)
    for expected in ("systemd-run", "mask", "net.core.rmem_max=16777216", "enable-linger"):
        assert expected in calls
    files = [f for f in (cli.folder / "cloud").rglob("*") if f.is_file() and f.stat().st_size < 1e5]
    assert not any(f"secret-of-{USER}".encode() in file.read_bytes() for file in files)

    elsewhere = cloud.sign_in(Cli(cli.folder / "elsewhere"))
    assert "Training ended: completed" in elsewhere("logs", "imagenet-4").stdout
    assert Path(elsewhere("fetch").stdout.strip(), "best.pt").exists()
    elsewhere("down", "--purge", "--yes")
    assert [key for key in cloud.stored() if key.startswith("runs/")] == []


@pytest.mark.slow
def test_with_the_command_killed_the_run_finishes_and_the_fleet_ends_itself(cli, cloud):
    cloud.moto("s3").create_bucket(Bucket=f"data-{cloud.account}")
    cloud.moto("s3").put_object(Bucket=f"data-{cloud.account}", Key="d/one.csv", Body=b"1,2")
    command = cli.spawn(*rented(1, "--data", f"s3://data-{cloud.account}/d/one.csv", "--", "once"))
    wait_for(lambda: published(cloud, "node-0.json") or command.poll())
    command.kill()
    wait_for(lambda: not cloud.ec2.alive())
    assert {each.reason for each in cloud.ec2.instances.values()} == {
        "Client.InstanceInitiatedShutdown"
    }
    assert json.loads(published(cloud, "ranks/0.json"))["data"] == {"one.csv": "1,2"}
    assert cli.json("status")["state"] == "succeeded"
    for _ in range(2):
        cli("down")
    assert cloud.leftovers() == []


@pytest.mark.slow
def test_with_ssh_cut_another_computer_can_watch_stop_and_resume(cli, cloud, tiny):
    cli(*rented(1, "--detach"))
    wait_for(lambda: published(cloud, "ranks/0.json"), pause=0.3)

    cloud.caller_address = "198.51.100.9"
    assert cli("ssh", "--", "printf", "%s", "a b $(id)").stdout == "a b $(id)"
    groups = cloud.moto("ec2").describe_security_groups()["SecurityGroups"]
    rules = [rule for group in groups for rule in group["IpPermissions"]]
    assert [r["CidrIp"] for rule in rules for r in rule["IpRanges"]] == ["198.51.100.9/32"]

    (cli.folder / ".ssh/config").write_text("Host 127.*\n  Port 9\n")
    tail = cli.spawn("tail")
    assert cli.json("status")["state"] == "running"
    elsewhere = cloud.sign_in(Cli(cli.folder / "elsewhere"))
    assert "still live" in elsewhere.error(*launch("demo", tiny, 1))
    assert [run["state"] for run in elsewhere.json("ls")["runs"]] == ["running"]
    assert "add --yes" in elsewhere.error("down")
    stopped = elsewhere.json("stop")
    assert (stopped["state"], cloud.leftovers()) == ("stopped", [])
    assert "saved on SIGTERM" in tail.communicate(timeout=60)[0]

    cloud.sign_in(cli)
    rivals = [each.spawn("resume", "--yes", "--detach") for each in (cli, elsewhere)]
    assert sorted(rival.wait() for rival in rivals) == [0, 2]
    assert cloud.ec2.most_at_once == 1
    wait_for(lambda: b"in attempt 2" in published(cloud, "node-0.log") or not cloud.ec2.alive())
    log = published(cloud, "node-0.log").decode()
    assert re.search(r"saved on SIGTERM.*from [1-9]\d* in attempt 2", log, re.DOTALL), log
    resumed = cli.json("status")
    assert (resumed["attempt"], resumed["usd"] > stopped["usd"]) == (2, True)
    elsewhere("down", "--all", "--yes")
    assert cloud.leftovers() == []


@pytest.mark.slow
def test_a_gpu_type_never_falls_back_to_the_cpu(cli, cloud, tiny):
    message = cli.error(*launch("demo", tiny, 1)[:-3])
    assert "cannot use GPU 0" in message
    assert cloud.leftovers() == []


@pytest.mark.slow
def test_sigterm_before_the_agents_start_gives_the_machines_back(cli, cloud, tiny):
    command = cli.spawn(*launch("demo", tiny, 2))
    wait_for(
        lambda: any(
            "sysctl" in call for i in cloud.ec2.alive() if i.sandbox for call in i.sandbox.calls
        )
    )
    command.send_signal(signal.SIGTERM)
    assert command.wait() == 130
    assert (cli.json("status")["state"], cloud.leftovers()) == ("stopped", [])


@pytest.mark.slow
def test_results_that_s3_refuses_are_fetched_from_the_node(cli, cloud, colours, tiny):
    def refuse_nodes(call, perform):
        if call.caller != USER and call.operation == "PutObject" and call.resource.endswith(".pt"):
            raise Refusal("AccessDenied", status=403)
        return perform()

    cloud.interfere = refuse_nodes
    cli(*launch(f"node:{colours}", tiny, 2, "--detach", "--epochs", 1))
    wait_for(lambda: len(cloud.ec2.alive()) == 1)  # node 1 had only its log to save
    wait_for(lambda: cli.json("status")["state"] == "succeeded", pause=1)
    (cli.folder / ".ssh/config").write_text("Host 127.*\n  Port 9\n")
    assert "cannot reach" in cli.error("stop", status=1)
    assert len(cloud.ec2.alive()) == 1
    cloud.sign_in(cli)
    assert "have not reached S3" in cli.error("down")
    assert Path(cli("fetch").stdout.strip(), "final.pt").exists()
    assert not published(cloud, "last.pt")
    cli("stop")
    assert published(cloud, "last.pt") == (cli.home / "runs/imagenet-2/last.pt").read_bytes()
    assert cloud.leftovers() == []
