"""From the request to the workers: failed boots, what runs at once, and how long it all took."""

import json
import re
import sysconfig
from dataclasses import replace
from types import SimpleNamespace

import pytest

from imagenet18 import polling
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.attempts import Attempt
from imagenet18.providers.aws import boot, offer, renting
from imagenet18.providers.aws.config import AwsOptions
from imagenet18.remote.connection import RefusedError
from tests.rig.cloud import USER, Refusal
from tests.support.aws import calls, launch, put_data, record_of
from tests.support.cli import wait_for
from tests.support.hurried import Clock, run_hurried
from tests.support.script import rented


def consoles(cli):
    return {path.name: path.read_text() for path in cli.home.glob("runs/*/console-*.log")}


def test_a_fleet_that_ssh_cannot_reach_is_given_up_early_and_leaves_its_consoles(cli, dry_cloud):
    def looks(passes):
        dry_cloud.ec2.passes_status_checks, before = passes, len(dry_cloud.calls)
        said = run_hurried(cli, *launch("demo", "demo", 2))[1]
        return len(calls(dry_cloud, "DescribeInstances", before)), said

    dry_cloud.ec2.doomed_zones = {"us-east-1a"}
    (early, said), (late, _) = looks(True), looks(False)
    assert "pass EC2's status checks" in said
    assert early < late / 2
    assert consoles(cli) == {
        f"console-{name}.log": f"[    0.000000] Linux on {name}\n"
        for name in dry_cloud.ec2.instances
    }
    assert len(dry_cloud.ec2.instances) == 8


def test_sshd_may_start_minutes_after_the_status_checks_pass(monkeypatch):
    monkeypatch.setattr(polling, "time", clock := Clock())
    monkeypatch.setattr(renting, "ended_instances", lambda *_: {})
    monkeypatch.setattr(boot._StatusChecks, "_all_pass", lambda _: True)

    def log_in(rank):
        if clock.now < 280:
            raise UnreachableError("no answer")

    boot.wait_for_ssh(None, SimpleNamespace(record=None), ["i-0"], log_in, 1, print)
    assert clock.now >= 280


def test_an_address_that_a_proxy_gave_is_doubted(cli, dry_cloud):
    """The emulator is the proxy too, and answers for the name that it is asked for."""
    cli.env |= {"IMAGENET18_ADDRESS_URL": "http://address.invalid/address"}
    cli.env |= {"http_proxy": dry_cloud.url, "no_proxy": "127.0.0.1"}
    _, said = run_hurried(cli, "doctor", "--instance-type", "g4dn.xlarge", "--data", "demo")
    assert re.search("warning +firewall: .*203.0.113.7/32.* a web proxy's", said)


@pytest.mark.parametrize(("refuses_for", "is_reached"), [(30, True), (200, False)])
def test_each_host_has_its_own_time_in_which_to_accept_logins(monkeypatch, refuses_for, is_reached):
    monkeypatch.setattr(polling, "time", clock := Clock())
    monkeypatch.setattr(renting, "ended_instances", lambda *_: {})

    def log_in(rank):
        if (up_for := clock.now - 300 * rank) < 0:
            raise UnreachableError("no answer")
        if up_for < refuses_for:
            raise RefusedError(f"node {rank} refused the key")

    run = SimpleNamespace(record=None)
    if is_reached:
        boot.wait_for_ssh(None, run, ["i-0", "i-1"], log_in, 1, print)
        assert 330 <= clock.now < 400
    else:
        with pytest.raises(Error, match="node 0 refused"):
            boot.wait_for_ssh(None, run, ["i-0", "i-1"], log_in, 1, print)


@pytest.mark.parametrize(
    ("options", "cards"),
    [([], []), (["--private-ips"], [1]), (["--private-ips", "--efa", "all"], [*range(1, 17)])],
)
def test_a_b300_gets_no_efa_on_its_first_card(cli, options, cards):
    fleet = ["--instance-type", "p6-b300.48xlarge", "--machines", 2, "--ssh-cidr", "10.0.0.0/8"]
    _, said = run_hurried(cli, "launch", "--dry-run", "--json", *fleet, *options)
    plan = json.loads(said)
    primary, *others = plan["requests"][-1]["parameters"]["NetworkInterfaces"]
    assert primary["InterfaceType"] == "interface"
    assert [(e["NetworkCardIndex"], e["InterfaceType"]) for e in others] == [
        (n, "efa-only") for n in cards
    ]
    notes = " ".join(plan["notes"])
    assert ("does not list p6-b300" in notes, "plain TCP" in notes) == (True, not cards)


@pytest.mark.parametrize(("machines", "rate"), [(16, 300), (17, 294), (50, 100), (51, None)])
def test_a_fleets_initialization_rates_stay_within_the_regions_total(machines, rate):
    instance = offer.unresolved(AwsOptions(instance_type="p4d.24xlarge")).instance
    assert offer.requests.initialization_rate(instance, machines) == rate


def test_the_image_is_loaded_faster_within_the_cap_unless_that_is_refused(cli, dry_cloud):
    dry_cloud.markets.prices["g4dn.xlarge"] = 20
    for limit in (5000, 0):
        dry_cloud.ec2.initialization_rate_limit = limit
        run_hurried(cli, *launch("demo", "demo", 2, "--max-cost", 10))
    disks = [
        request["BlockDeviceMappings"][0]["Ebs"] for request, _ in dry_cloud.ec2.tokens.values()
    ]
    assert [disk.get("VolumeInitializationRate") for disk in disks] == [300, None]
    assert [zone for _, zone in dry_cloud.ec2.tokens] == ["us-east-1a"] * 2
    fast, slow = (record_of(cli, run)["attempts"][0] for run in ("imagenet-2", "imagenet-2.2"))
    assert (fast["upfront_usd"], slow["upfront_usd"]) == (pytest.approx(2 * 45 * 0.0036), 0)
    most = fast["upfront_usd"] + (fast["deadline"] - fast["started"]) * fast["hourly_usd"] / 3600
    assert 9.98 < most <= 10


@pytest.mark.slow
def test_a_node_copies_imports_and_installs_at_once_while_another_still_boots(cli, cloud):
    """Node 1 boots, and node 0's import and install end, only once node 0 has copied the data."""
    ec2, source = cloud.ec2, put_data(cloud)
    ec2.poweroff_seconds = ec2.termination_seconds = 9999

    def on_node_0(pattern):
        first = next(iter(ec2.instances.values()))
        return first.sandbox and list(first.sandbox.folder.glob(pattern))

    def is_busy():
        return all(map(on_node_0, ("tmp/importing", "tmp/installing", "var/**/one.csv")))

    def slow_image(folder):
        packages = folder / f"opt/pytorch/lib/python{sysconfig.get_python_version()}/site-packages"
        packages.mkdir(parents=True)
        (packages / "slow.pth").write_text(f"import sys; exec({SLOW!r})\n")

    ec2.image = slow_image
    ec2.boot_seconds = lambda instance: 9999 if instance.number and not is_busy() else 0
    command = cli.spawn(*rented(2, "--data", source, "--pip", "numpy", "--", "once"))
    wait_for(
        lambda: (len(ec2.instances) == 2 and all(i.sandbox for i in ec2.alive())) or command.poll()
    )
    for instance in ec2.alive():
        (instance.sandbox.folder / "tmp/go").touch()
    said = command.communicate(timeout=300)[0]
    assert command.returncode == 0, said

    # Neither its own shutdown, which is billed, nor its termination has been waited for.
    assert [(i.state, i.reason) for i in ec2.instances.values()] == [
        ("shutting-down", "Client.UserInitiatedShutdown")
    ] * 2
    status = cli.json("status")
    assert (status["fetched"], status["released"]) == (True, True)
    stages = status["stages"]
    names = "queue, boot, set-up, packages, torch import, data copy, data wait, workers, upload"
    assert stages.keys() == set(names.split(", "))
    cli("report")
    assert "torch import, beside set-up" in (cli.folder / "report.html").read_text()
    estimate = cli.json("estimate", "--instance-type", "g4dn.xlarge", "--machines", 1)
    parts = {part["part"]: part["seconds"] for part in estimate["parts"]}
    assert (parts["boot"], parts["teardown"]) == (
        stages["boot"] + stages["set-up"],
        stages["upload"],
    )


# In the image's Python: holds up the first import of torch and the look for missing requirements.
SLOW = """
import os, time
line = " ".join(sys.orig_argv)
for words, mark in (("; import torch;", "importing"), ("-m pip install", "installing")):
    if words in line:
        sys.modules["torch"] = sys  # at its low priority, the real one may outlast the run
        open(f"/tmp/{mark}", "w").close()
        while not os.path.exists("/tmp/go"):
            time.sleep(0.1)
        while mark == "installing" and not os.path.getsize("../import-seconds"):
            time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_node_that_may_not_write_its_results_is_found_before_it_trains(cli, cloud):
    def deny_nodes(call, perform):
        if call.caller != USER and call.operation == "PutObject":
            raise Refusal("AccessDenied", status=403)
        return perform()

    cloud.interfere = deny_nodes
    said = cli.error(*rented(1, "--detach"), status=1)
    assert ("cannot use the results" in said, "KMS" in said, cloud.leftovers()) == (True, True, [])


def test_later_estimates_use_the_timings_of_their_own_type():
    def timed(name, boot, gb, copy):
        stages = {"boot": boot, "set-up": 20, "data copy": copy, "upload": 5}
        return Attempt(0, 1, instance_type=name, first_phase_gb=gb, stages=stages)

    options = AwsOptions(instance_type="p5.48xlarge", data="s3://b/d")
    resolved = replace(offer.unresolved(options), first_phase_gb=60)
    assert offer.estimate_overheads(options, resolved, [], None) == (300, 90, 60, 0)
    earlier = [
        timed("p4d.24xlarge", 999, 10, 999),
        timed("p5.48xlarge", 100, 10, 5),
        timed("p5.48xlarge", 110, 0.001, 1),  # too little data to show a speed
        timed("p5.48xlarge", 900, 10, 5),
    ]
    assert offer.estimate_overheads(options, resolved, earlier, None) == (130, 10, 5, 3)
