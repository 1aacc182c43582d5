"""The manifests and the cluster's answers, with no cluster."""

import base64
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.providers.kubernetes import manifests, states
from imagenet18.providers.kubernetes.options import read_overlay
from tests.support.scheduled import planned
from tests.support.script import CODE

OVERLAY = """
metadata: {annotations: {k8s.v1.cni.cncf.io/networks: ib}}
spec:
  tolerations: [{key: spot, operator: Exists}]
  volumes: [{name: shm, hostPath: {path: /dev/shm}}]
  containers:
    - resources: {limits: {rdma/ib: 1}, requests: {memory: null}}
      env: [{name: IMAGENET18_CORES, value: "3"}]
"""


def objects(**options):
    provider, plan = planned("kubernetes", image="torch:1", volume="lab", **options)
    return {each["kind"]: each for each in provider.dry_run(plan)["manifests"]}


def pod_of(found):
    template = found["Job"]["spec"]["template"]
    return template, template["spec"], template["spec"]["containers"][0]


def test_the_job_is_indexed_and_its_pods_find_node_0_through_a_headless_service():
    found = objects(machines=4, gpus_per_machine=8, max_hours=1, queue="night", namespace="ml")
    assert list(found) == ["ConfigMap", "Service", "Job"]
    name, job = found["Job"]["metadata"]["name"], found["Job"]["spec"]
    template, pod, container = pod_of(found)
    assert {(o["metadata"]["name"], o["metadata"]["namespace"]) for o in found.values()} == {
        (name, "ml")
    }
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 4, 4)
    assert found["Service"]["spec"]["clusterIP"] == "None"
    assert found["Service"]["spec"]["selector"] == {"job-name": name}
    assert (pod["subdomain"], container["command"][-2]) == (name, f"{name}-0.{name}")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "64Gi"}} in pod["volumes"]
    assert template["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert found["Job"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "night"
    assert (job["suspend"], "activeDeadlineSeconds" in job) == (True, False)
    assert json.loads(found["ConfigMap"]["data"]["job.json"])["time_limit"] == 3600


def test_a_users_text_is_not_expanded_and_a_secret_is_not_shown(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-3f9a7c1e")
    options = {"code": str(CODE), "script": "count.py", "trainer_flags": ["$(HOME)"]}
    found = objects(**options, secret=["TOKEN"], python="/$(x)/python", env=["A=$(TOKEN)"])
    container = pod_of(found)[2]
    assert re.findall(r"(?<!\$)\$\(\w+\)", json.dumps(container)) == ["$(POD_NAME)"]
    assert found["Secret"]["data"] == {"TOKEN": ""}
    assert container["envFrom"] == [{"secretRef": {"name": found["Secret"]["metadata"]["name"]}}]
    assert json.loads(found["ConfigMap"]["data"]["job.json"])["env"] == {"A": "$(TOKEN)"}


def test_only_a_compile_cache_in_a_bucket_needs_a_secret():
    found = objects(schedule="fast", output="s3://lab/runs")
    assert found["Secret"]["data"] == {"IMAGENET18_SIGNING_KEY": ""}
    assert pod_of(found)[2]["envFrom"] == [
        {"secretRef": {"name": found["Job"]["metadata"]["name"]}}
    ]
    assert "Secret" not in objects(schedule="fast")
    assert "Secret" not in objects(schedule="demo", output="s3://lab/runs")


def test_the_plan_says_where_the_results_go_and_that_the_gpu_is_unknown():
    _, plan = planned("kubernetes", image="i", volume="lab", schedule="sprint")
    assert plan.fleet.submission[-1] == "keep the results in the volume lab"
    assert plan.forecast.basis.text.endswith("scaled to a GPU of unknown type")
    _, plan = planned("kubernetes", image="i", volume="lab", output="s3://lab/mine")
    assert plan.fleet.submission[-1] == "keep the results in s3://lab/mine"


def test_code_goes_in_the_config_map_only_if_it_fits(tmp_path):
    (tmp_path / "s.py").touch()
    for size, fits in ((500_000, True), (900_000, False)):
        (tmp_path / "noise").write_bytes(random.Random(0).randbytes(size))
        archives = objects(code=str(tmp_path), script="s.py")["ConfigMap"]["binaryData"]
        assert ("code.tar.gz" in archives) == fits
        assert sum(len(base64.b64decode(each)) for each in archives.values()) < 1 << 20


def test_an_overlay_adds_replaces_and_removes(tmp_path):
    (path := tmp_path / "pod.yaml").write_text(OVERLAY)
    template, pod, container = pod_of(objects(pod_overlay=read_overlay(path)))
    assert template["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "ib"}
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert {"name": "shm", "hostPath": {"path": "/dev/shm"}} in pod["volumes"]
    assert container["resources"] == {
        "requests": {"cpu": "4", "nvidia.com/gpu": 1},
        "limits": {"nvidia.com/gpu": 1, "rdma/ib": 1},
    }
    assert {"name": "IMAGENET18_CORES", "value": "3"} in container["env"]
    assert (container["image"], len(container["env"])) == ("torch:1", 3)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is not one YAML mapping"),
        ("a: 1\n---\nb: 2", "is not one YAML mapping"),
        ("kind: Job\nspec: {}", "is not a pod"),
        ("containers: [{name: main}]", "a container named main"),
        ("tolerations: []\ntolerations: []", "has tolerations twice"),
        ("a: &a [*a]", "cannot be read"),
        ("a: [", "cannot be read"),
    ],
)
def test_a_doubtful_overlay_is_refused(tmp_path, text, problem):
    (path := tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(UsageError, match=problem):
        read_overlay(path)


def test_the_transfer_pod_can_go_wherever_the_job_can_and_takes_no_gpu(tmp_path):
    mount = "containers:\n- volumeMounts: [{name: imagenet18, mountPath: /tmp}]\n"
    mount += "  resources: {limits: {rdma/ib: 1}}"
    (path := tmp_path / "pod.yaml").write_text(mount)
    options = planned("kubernetes", image="i", volume="v", pod_overlay=read_overlay(path))[
        0
    ].options
    pod = manifests.transfer_pod(options, "python3", "t", "id")["spec"]
    (container,) = pod["containers"]
    assert {m["name"] for m in container["volumeMounts"]} <= {v["name"] for v in pod["volumes"]}
    assert pod["tolerations"] == pod_of(objects())[1]["tolerations"]
    assert container["resources"]["limits"].keys() == {"cpu", "memory"}


def test_beside_s3_the_volume_is_read_only():
    claim = {"claimName": "lab", "readOnly": True}
    volumes = pod_of(objects(output="s3://lab/runs"))[1]["volumes"]
    assert {"name": "volume", "persistentVolumeClaim": claim} in volumes


@given(st.text(min_size=1, max_size=100), st.integers(1, 9999))
def test_any_runs_name_gives_a_dns_label_for_each_pod(run, attempt):
    name = manifests.job_name(run, "0123456789ab", attempt)
    assert re.fullmatch(r"[a-z][a-z\d-]{0,61}\d", f"{name}-1023")


def test_the_pod_that_ended_the_job_is_named_and_not_those_that_ended_with_it():
    def pod(rank, **terminated):
        status = [{"name": "agent", "state": {"terminated": terminated}}]
        metadata = {"annotations": {"batch.kubernetes.io/job-completion-index": str(rank)}}
        return {"metadata": metadata, "status": {"phase": "Failed", "containerStatuses": status}}

    job = {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    pods = [pod(1, exitCode=137, reason="OOMKilled"), pod(0, exitCode=75)]
    state = states.job_state(states.Snapshot(job, pods), [])
    assert (state.phase, "pod 1 ran out of memory" in state.reason) == ("ended", True)
