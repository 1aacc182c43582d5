"""The Kubernetes rig behaves as the tests that use it assume."""

import json
import subprocess

import pytest
import yaml

from tests.rig.kubernetes import manifest
from tests.support.cli import GUARD, wait_for

pytestmark = pytest.mark.slow

ALL_REDUCE = """
import importlib.util, os, pathlib, sitecustomize, torch, torch.distributed as dist
assert not importlib.util.find_spec("imagenet18")
rank = int(os.environ["JOB_COMPLETION_INDEX"])
dist.init_process_group("gloo", init_method="tcp://pair-0.pair:29500", rank=rank, world_size=2)
dist.all_reduce(total := torch.tensor(rank + 1))
pathlib.Path(f"/shared/{rank}").write_text(f"{total.item()} {sitecustomize.__file__}")
dist.destroy_process_group()
"""


def start_pair(kubernetes, *command):
    pod = yaml.safe_load(kubernetes.overlay.read_text())
    pod |= {"subdomain": "pair", "restartPolicy": "Never"}
    pod["volumes"].append({"name": "v", "persistentVolumeClaim": {"claimName": kubernetes.claim}})
    (agent,) = pod["containers"]
    agent["volumeMounts"].append({"name": "v", "mountPath": "/shared"})
    agent |= {"image": kubernetes.image, "command": list(command)}
    agent["resources"] = {"limits": {"cpu": 4, "nvidia.com/gpu": 1}}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    job["template"] = {"spec": pod}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True}
    items = [
        manifest("Service", "pair", spec=service | {"selector": {"job-name": "pair"}}),
        manifest("Job", "pair", spec=job) | {"apiVersion": "batch/v1"},
    ]
    kubernetes.kubectl("create", "-f", "-", input=yaml.safe_dump_all(items))


def outcome(kubernetes):
    return kubernetes.kubectl("get", "job/pair", "--output=jsonpath={.status.conditions[0].reason}")


def test_two_pods_reduce_through_a_headless_service(kubernetes):
    assert kubernetes.leftovers() == []
    start_pair(kubernetes, kubernetes.python, "-c", ALL_REDUCE)
    reason = wait_for(lambda: outcome(kubernetes), pause=0.5)
    assert reason == "CompletionsReached", kubernetes.kubectl("logs", "--selector=job-name=pair")
    for rank in "01":
        assert (kubernetes.volume / rank).read_text() == f"3 {GUARD}/sitecustomize.py"
    assert {"job.batch/pair", "service/pair"} < set(kubernetes.leftovers())


def test_an_evicted_pod_is_told_to_end(kubernetes):
    script = "trap 'touch /shared/ended; exit 1' TERM; touch /shared/$(hostname); sleep 600 & wait"
    start_pair(kubernetes, "sh", "-c", script)
    wait_for((kubernetes.volume / "pair-0").exists)
    first = "--selector=batch.kubernetes.io/job-completion-index=0"
    kubernetes.evict(kubernetes.kubectl("get", "pods", first, "--output=name").strip())
    wait_for((kubernetes.volume / "ended").exists)


def test_a_service_account_has_only_its_own_rights(kubernetes, cli):
    def ask(*argv):
        command = [*kubernetes.enter, "kubectl", "--namespace", kubernetes.namespace, *argv]
        return subprocess.run(command, env=cli.env, capture_output=True, text=True)

    assert json.loads(ask("get", "jobs", "--output=json").stdout)["items"] == []
    cli.env["KUBECONFIG"] = str(kubernetes.kubeconfig_for("default"))
    assert "Forbidden" in ask("get", "jobs").stderr
