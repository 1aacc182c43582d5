"""Runs on a real Kubernetes node."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from imagenet18.runs.run import read_record
from tests.support import scheduled
from tests.support.cli import ROOT, wait_for
from tests.support.script import SCRIPT, saved
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.slow
KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-key-secret"}


@pytest.fixture
def in_bucket(cli, kubernetes):
    """The options of a run whose results go to moto, on the node's address."""
    endpoint = f"http://{kubernetes.node_address}:5000"
    cli.env |= KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    python = [*kubernetes.enter, sys.executable]
    server = [*python, "-m", "moto.server", "-H", kubernetes.node_address, "-p", "5000"]
    make = [*python, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='lab')"]
    quiet = {"env": cli.env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    output = ["--output", "s3://lab/mine", "--env", f"AWS_ENDPOINT_URL={endpoint}"]
    with subprocess.Popen(server, **quiet) as moto:
        try:
            wait_for(lambda: not subprocess.run(make, **quiet).returncode)
            yield [*kubernetes.options, "--no-gpu", *output]
        finally:
            moto.terminate()


def take_role(cli, kubernetes, role):
    kubernetes.kubectl("create", "-f", "-", input=role)
    kubernetes.kubectl("create", "serviceaccount", "me")
    account = f"--serviceaccount={kubernetes.namespace}:me"
    kubernetes.kubectl("create", "rolebinding", "me", "--role=imagenet18", account)
    cli.env["KUBECONFIG"] = str(kubernetes.kubeconfig_for("me"))


def pod(kubernetes, rank):
    selector = ["-l", f"batch.kubernetes.io/job-completion-index={rank}"]
    running = [*selector, "--field-selector=status.phase=Running"]
    return kubernetes.kubectl("get", "pods", *running, "-o", "name").strip().removeprefix("pod/")


def wait_for_reason(cli, text):
    wait_for(lambda: text in (cli.json("status")["reason"] or ""), 60, pause=1)
    assert cli.json("status")["state"] == "queued"


def test_with_only_the_printed_role_a_run_outlives_an_eviction(cli, kubernetes, colours, tiny):
    take_role(cli, kubernetes, cli("doctor", "--rbac-role").stdout)
    cli.env["TOKEN"] = "hunter2-3f9a7c1e"
    workdir = kubernetes.volume / "imagenet18-work"
    slowly, throttle = scheduled.throttled(kubernetes.volume, "/volume")
    training = ["--data", colours, "--schedule", tiny, "--epochs", scheduled.EPOCHS]
    options = [*kubernetes.options, "--machines", 2, "--no-gpu", "--secret", "TOKEN", *slowly]
    cli("launch", *options, *training, "--detach")

    scheduled.wait_until_training(workdir, 1)
    facts = "echo $IMAGENET18_CORES $TOKEN; df -m /dev/shm; ls job.json"
    said = cli("ssh", "--node", 1, "--", facts).stdout.split()
    assert (said[:2], "1024" in said) == (["1", "hunter2-3f9a7c1e"], True)
    kubernetes.evict(pod(kubernetes, 1))
    scheduled.wait_until_training(workdir, 2)
    throttle.unlink()
    kubernetes.kubectl("wait", "job", "--all", "--for=condition=Complete", "--timeout=200s")

    kubernetes.kubectl("delete", "job", "--all")  # as its time to live will, with all that it owns
    wait_for(lambda: not kubernetes.leftovers(), 30, pause=0.5)
    assert cli.json("status")["state"] == "succeeded"
    mistake = ["resume", "--extra-epochs", 1, "--image", "localhost/absent:1"]
    assert "cannot get the image" in cli.error(*mistake, status=1)  # which must not lock us out
    cli("down")
    status = cli.json("status")
    assert (status["state"], status["attempt"]) == ("failed", 3)
    assert not list(workdir.glob("runs/*"))
    wait_for(lambda: not kubernetes.leftovers(), 30, pause=0.5)
    (pack,) = cli.home.glob("packs/*")
    scheduled.assert_as_if_unbroken(cli, status | {"attempt": 2}, "--data", pack, *training[2:])


def test_a_stuck_job_is_named_and_down_leaves_nothing_but_what_is_not_ours(cli, kubernetes):
    kubernetes.kubectl("create", "configmap", "theirs")
    launch = ["launch", *kubernetes.options, *SCRIPT, "--detach"]

    def down():
        cli("down", "--yes")
        assert kubernetes.leftovers() == ["configmap/theirs"]

    assert (
        "GPUs for 0 of the 1 pods"
        in cli(*launch, "--gpus-per-machine", 4, "--cores", 1, "--memory", "1Gi").stderr
    )
    wait_for_reason(
        cli, "pod 0 cannot be scheduled: 0/1 nodes are available: 1 Insufficient nvidia"
    )
    down()

    cli(*launch, "--no-gpu", "--image", "localhost/absent:1")
    wait_for_reason(cli, "pod 0 cannot get the image localhost/absent:1")
    down()

    said = cli.error(*launch[:-1], "--no-gpu", "--python", "/no/python", status=1)
    assert re.search("(?s)failed: .*its Job ended: pod 0 .*/no/python", said)
    down()

    cli(*launch, "--queue", "night")
    wait_for_reason(cli, "Kueue has not admitted it from night")
    with scheduled.paused(cli, "kubectl", "get pods -l job-name", "stop") as stop:
        status = cli.json("status")  # the Job is gone, and `stop` has not yet recorded why
    assert status["state"] == "stopped"
    assert not read_record(Path(status["dir"])).handle["has_files"]
    said = stop.communicate(timeout=100)[0]
    assert stop.returncode == 0, said

    kubernetes.kubectl("create", "quota", "small", "--hard=requests.nvidia.com/gpu=0")
    wait_for(lambda: "used" in kubernetes.kubectl("get", "quota", "-o", "json"))
    assert "exceeded quota: small" in cli(*launch).stderr
    wait_for_reason(cli, "exceeded quota: small")
    down()
    assert 'persistentvolumeclaims "other" not found' in cli.error(*launch, "--volume", "other")


def test_down_ends_a_script_that_ignores_sigterm(cli, kubernetes):
    script = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up'); time.sleep(999)"
    (cli.folder / "s.py").write_text(script)
    cli("launch", *kubernetes.options, "--script", "s.py", "--no-gpu", "--detach")
    wait_for(lambda: any(log.read_text() for log in kubernetes.volume.rglob("node-0.log")))
    assert "still ending" not in cli("down", "--yes").stderr
    assert not kubernetes.leftovers()


def test_a_part_of_a_fleet_gives_up_its_gpus_with_nobody_following(cli, kubernetes):
    options = ["--machines", 2, "--gpus-per-machine", 2, "--cores", 1, "--memory", "1Gi"]
    cli("launch", *kubernetes.options, *SCRIPT, *options, "--start-timeout", "8s", "--detach")
    kubernetes.kubectl("wait", "job", "--all", "--for=condition=Failed", "--timeout=100s")
    assert not kubernetes.kubectl(
        "get", "pods", "--field-selector=status.phase!=Failed", "-o", "name"
    )
    status = cli.json("status")
    assert (status["state"], "did not start within 8 s" in status["error"]) == ("lost", True)


def test_with_results_in_s3_a_run_continues_after_its_time_limit(cli, kubernetes, in_bucket):
    (cli.folder / "set.csv").write_text("1,2")
    options = [*in_bucket, "--volume", "", *(f"--secret={name}" for name in KEYS)]
    limits = ["--max-hours", 30 / 3600, "--max-restarts", 1]
    status = cli.json("launch", *options, *limits, *SCRIPT, "--data", "set.csv", "--yes", status=1)
    assert (status["state"], status["attempt"]) == ("stopped", 2)
    assert status["error"] == "it reached its time limit"
    state = saved(status)
    assert (state["found"], state["data"], state["saved"]) == (["0.json"], {"set.csv": "1,2"}, True)
    assert not kubernetes.leftovers()


def test_the_next_job_gets_the_compile_cache_from_s3_unless_it_may_have_no_secret(
    cli, kubernetes, in_bucket
):
    role = yaml.safe_load(cli("doctor", "--rbac-role").stdout)
    take_role(cli, kubernetes, yaml.safe_dump(role))
    shutil.copytree(ROOT / "tests/support/compiler", kubernetes.volume / "compiler")
    # The keys are not given as secrets here, so that only the cache needs a Secret.
    env = [f"--env={name}={value}" for name, value in KEYS.items()]
    options = [*in_bucket, *env, "--env=PYTHONPATH=/volume/compiler", "--data", "demo"]

    def run():
        done = cli("launch", *options, "--max-restarts", 0, "--", "--compile", status=1)
        return done.stdout + done.stderr

    assert "the cache had 0" in run()
    assert "the cache had 1" in run()
    wait_for(lambda: not kubernetes.leftovers(), 30, pause=0.5)

    kubernetes.kubectl("create", "quota", "none", "--hard=secrets=0")
    wait_for(lambda: "used" in kubernetes.kubectl("get", "quota", "-o", "json"))
    cli.env["TOKEN"] = "hunter2-3f9a7c1e"
    assert "ask for a larger quota" in cli.error("launch", *options, "--secret", "TOKEN")

    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["secrets"]]
    kubernetes.kubectl("replace", "-f", "-", input=yaml.safe_dump(role))
    said = run()
    assert "the cache had 0" in said
    assert "needs a Secret, and you may not create one" in said
    wait_for(lambda: not kubernetes.leftovers(), 30, pause=0.5)


def test_the_dry_runs_manifests_run_by_themselves_and_install_what_is_missing(cli, kubernetes):
    make_wheel(kubernetes.volume / "wheels", "absent")
    script = "import absent, os; open(os.environ['IMAGENET18_RESULTS'] + '/done', 'x')"
    (cli.folder / "s.py").write_text(script)
    options = ["--script", "s.py", "--pip", "absent", "--wheelhouse", "node:/volume/wheels"]
    planned = cli.json("launch", *kubernetes.options, *options, "--no-gpu", "--dry-run")
    kubernetes.kubectl("create", "-f", "-", input=yaml.safe_dump_all(planned["manifests"]))
    kubernetes.kubectl("wait", "job", "--all", "--for=condition=Complete", "--timeout=100s")
    assert list(kubernetes.volume.glob("*/runs/*/results/output-0/done"))


def test_a_transfer_pod_is_left_to_its_command_and_replaced_if_it_is_evicted(cli, kubernetes):
    def paused(command):
        return scheduled.paused(cli, "kubectl", "exec -i imagenet18-transfer", command)

    def transfer_pods():
        return {name for name in kubernetes.leftovers() if "transfer" in name}

    def leave_a_pod(command):
        with paused(command) as killed:
            killed.kill()
            killed.communicate()
        (left,) = transfer_pods()
        return left

    # It waits, since a launch that saw it end would release the run itself.
    script = "import os, time\nwhile not os.path.exists('/volume/go'): time.sleep(0.1)\n"
    (cli.folder / "s.py").write_text(script + "print('finished')")
    cli("launch", *kubernetes.options, "--script", "s.py", "--no-gpu", "--detach")
    (kubernetes.volume / "go").touch()
    kubernetes.kubectl("wait", "job", "--all", "--for=condition=Complete", "--timeout=100s")
    left = leave_a_pod("fetch")
    # It would end by itself in a minute. This exec may die with it, so its status means nothing.
    end_it = ["kubectl", "-n", kubernetes.namespace, "exec", left, "--", "sh", "-c", "kill 1"]
    subprocess.run([*kubernetes.enter, *end_it], env=cli.env, capture_output=True)
    kubernetes.kubectl("wait", left, "--for=jsonpath={.status.phase}=Succeeded", "--timeout=100s")

    with paused("fetch") as fetch:
        late = time.monotonic() + 16  # a request may be older than the time allowed for retries
        (transfer,) = transfer_pods() - {left}
        assert cli.json("status")["state"] == "succeeded"  # which also releases the run
        wait_for(lambda: kubernetes.leftovers() == [transfer], 60)
        kubernetes.evict(transfer)
        wait_for(lambda: not kubernetes.leftovers(), 60)
        time.sleep(max(0, late - time.monotonic()))
    said = fetch.communicate(timeout=100)[0]
    assert (fetch.returncode, "cannot reach" in said) == (0, False), said
    assert "finished" in (cli.home / "runs/imagenet-1/node-0.log").read_text()

    wait_for(lambda: not kubernetes.leftovers(), 60)
    leave_a_pod("down")
    cli("down")
    assert not kubernetes.leftovers()
