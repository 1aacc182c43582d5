"""Builds a run's objects: a ConfigMap, a Secret, a headless Service and an Indexed Job."""

import base64
import json
import math
import os
import re
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.formats.job import (
    CACHE_LINK,
    CODE_FILE,
    CORES_VARIABLE,
    DEFAULT_PORT,
    RESTART_STATUS,
    SIGNING_KEY_VARIABLE,
)
from imagenet18.plan.options import seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.providers.deploy import wheelhouse_path
from imagenet18.providers.kubernetes.options import CONTAINER, KubernetesOptions, merge
from imagenet18.providers.scheduler import batch_job, cores_of

Manifest = dict[str, Any]

ID_LABEL = "imagenet18/id"
GPU = "nvidia.com/gpu"
VOLUME, SCRATCH = "/volume", "/imagenet18"
WORKDIR = f"{VOLUME}/imagenet18-work"
GRACE_SECONDS = 150  # for the workers to save, and for the upload
SECRET_VERBS = ["create", "get", "patch", "delete"]
_CONFIG = "/imagenet18-config"
_CONFIG_MAP_BYTES = 1_000_000  # a little under the API's limit
_KILLED = [137, 143]
# The image needs only Python: this unpacks our code, and becomes the agent. Process 1 drops a
# SIGTERM that it has no handler for, so that is held until the agent has one.
_START = f"""\
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
import glob, os, sys, tarfile
if sys.version_info < (3, 11):
    sys.exit("%s is older than Python 3.11" % sys.executable)
for path in glob.glob("{_CONFIG}/*"):
    os.symlink(path, os.path.basename(path))
with tarfile.open("imagenet18.tar.gz") as tar:
    tar.extraction_filter = lambda member, _: member
    tar.extractall()
os.dup2(os.open("job.json", os.O_RDONLY), 0)
agent = ["-m", "imagenet18.agent.batch", os.environ["JOB_COMPLETION_INDEX"]]
os.execv(sys.executable, [sys.executable] + agent + sys.argv[1:])
"""
# It ends by itself once nothing has run in it for a while, in case its command was killed.
_IDLE = """\
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
idle = 0
while idle < 60:
    time.sleep(1)
    idle = 0 if sum(name.isdigit() for name in os.listdir("/proc")) > 1 else idle + 1
"""
_RULES = (
    ("batch", ["jobs"], ["create", "get", "list", "delete"]),
    ("", ["pods"], ["create", "get", "list", "delete"]),
    ("", ["pods/exec"], ["create", "get"]),
    ("", ["configmaps", "services"], ["create", "get", "list", "patch", "delete"]),
    ("", ["secrets"], SECRET_VERBS),
    ("", ["events"], ["list"]),
    ("", ["persistentvolumeclaims"], ["get"]),
)


def job_name(run: str, run_id: str, attempt: int) -> str:
    """Returns a name that is a DNS label, even with a pod's index after it."""
    words = re.sub(r"[^a-z0-9]+", "-", run.lower()).lstrip("-0123456789")[:30].rstrip("-")
    return f"{words or 'run'}-{run_id}-{attempt}"


def run_folder(run_id: str) -> str:
    return f"{WORKDIR}/runs/{run_id}"


def output_url(options: KubernetesOptions, run_id: str) -> str | None:
    return f"{options.output.rstrip('/')}/runs/{run_id}" if options.output else None


def uses_volume(options: KubernetesOptions) -> bool:
    """Whether results and uploads go on the volume. With --output, it is only read."""
    return bool(options.volume and not options.output)


def code_fits(plan: Plan) -> bool:
    """Whether the user's code goes in the ConfigMap, and so needs no upload."""
    code = plan.workload.code.archive if plan.workload.code else b""
    return len(code + bundle.archive() + batch_job(plan, "", 0).encode()) < _CONFIG_MAP_BYTES


def secret_data(plan: Plan, secrets: dict[str, str], signing_key: str) -> dict[str, str]:
    """Returns the variables in the Job's Secret. With none, it has no Secret."""
    return secrets | ({SIGNING_KEY_VARIABLE: signing_key} if plan.signs_compile_cache else {})


def manifests(
    plan: Plan, options: KubernetesOptions, run_id: str, secrets: dict[str, str]
) -> list[Manifest]:
    """Lists the Job last, so that what its pods mount is there before them."""
    if not options.image:
        raise UsageError("--provider kubernetes needs an image", "give --image, one with torch")
    name, machines = job_name(plan.run, run_id, plan.attempt), plan.fleet.machines
    archives = {"imagenet18.tar.gz": bundle.archive()}
    if plan.workload.code and code_fits(plan):
        archives[CODE_FILE] = plan.workload.code.archive
    queue = {"kueue.x-k8s.io/queue-name": options.queue} if options.queue else {}
    job = {
        "completionMode": "Indexed",
        "completions": machines,
        "parallelism": machines,
        # By index, or the delay before a new pod would double with every pod of the fleet.
        # The agents count the restarts; this only bounds pods that die before they can.
        "backoffLimitPerIndex": options.max_restarts,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {
            "rules": [
                {
                    "action": "FailJob",
                    "onExitCodes": {
                        "containerName": CONTAINER,
                        "operator": "NotIn",
                        "values": [RESTART_STATUS, *_KILLED],
                    },
                },
                {
                    "action": "Ignore",
                    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
                },
            ]
        },
        "ttlSecondsAfterFinished": 3600,
        **({"suspend": True} if queue else {}),  # until Kueue admits it
        "template": _template(plan, options, name, run_id, bool(secrets)),
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
    }
    config = {
        "data": {"job.json": _job_json(plan, options, run_id)},
        "binaryData": _base64(archives),
    }
    secret = {"data": _base64({key: os.fsencode(value) for key, value in secrets.items()})}

    def described(kind: str, labels: dict[str, str], content: Manifest) -> Manifest:
        metadata = _metadata(options, name, run_id, labels)
        version = "batch/v1" if kind == "Job" else "v1"
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    return [
        described("ConfigMap", {}, config),
        *([described("Secret", {}, secret)] if secrets else []),
        described("Service", {}, {"spec": service}),
        described("Job", queue, {"spec": job}),
    ]


def transfer_pod(options: KubernetesOptions, python: str, name: str, run_id: str) -> Manifest:
    """Returns a pod with no GPU, through which to reach the volume while no training pod runs."""
    pod = _base_template(options, run_id, on_gpu_nodes=True)  # the overlay may select them
    pod["spec"]["containers"][0]["command"] = [_literal(python), "-c", _IDLE]
    pod = _overlaid(pod, options)
    pod["spec"] |= {"activeDeadlineSeconds": 86_400, "terminationGracePeriodSeconds": 1}
    pod["spec"].pop("resourceClaims", None)
    size = {"cpu": "500m", "memory": "512Mi"}
    pod["spec"]["containers"][0]["resources"] = {"requests": size, "limits": size}
    metadata = merge(pod["metadata"], _metadata(options, name, run_id, {}))
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]}


def role(options: KubernetesOptions) -> Manifest:
    rules = [{"apiGroups": [g], "resources": kinds, "verbs": verbs} for g, kinds, verbs in _RULES]
    metadata = {"name": "imagenet18"} | (
        {"namespace": options.namespace} if options.namespace else {}
    )
    version = "rbac.authorization.k8s.io/v1"
    return {"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": rules}


def _job_json(plan: Plan, options: KubernetesOptions, run_id: str) -> str:
    cache = WORKDIR if uses_volume(options) else CACHE_LINK
    job = batch_job(
        plan,
        cache,
        seconds_in(options.start_timeout),
        shared_folder=run_folder(run_id) if uses_volume(options) else None,
        # The Job's own deadline would count the time that its pods wait.
        time_limit=plan.budget.seconds if plan.budget else None,
        wheels=wheelhouse_path(options.wheelhouse, cache),
        upload_to=output_url(options, run_id),
        region=options.region,
    )
    return job.encode().decode()


def _template(
    plan: Plan, options: KubernetesOptions, name: str, run_id: str, has_secret: bool
) -> Manifest:
    fleet, each = plan.fleet, plan.fleet.gpus_per_machine
    gpus = {GPU: each} if fleet.on_gpu else {}
    memory = options.memory or f"{each * (16 if fleet.on_gpu else 2)}Gi"
    shm = options.shm or f"{each * (8 if fleet.on_gpu else 1)}Gi"
    cores = {"resourceFieldRef": {"resource": "requests.cpu"}}  # a container sees all of its node's
    agent = ["$(POD_NAME)", f"{name}-0.{name}", str(DEFAULT_PORT)]
    container = {
        "name": CONTAINER,
        "command": [_literal(fleet.nodes[0].python), "-c", _START, *agent],
        "workingDir": SCRATCH,
        "env": [
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": CORES_VARIABLE, "valueFrom": cores},
            {"name": "TMPDIR", "value": SCRATCH},
        ],
        **({"envFrom": [{"secretRef": {"name": name}}]} if has_secret else {}),
        "resources": {
            "requests": {"cpu": str(cores_of(options, fleet)), "memory": memory, **gpus},
            "limits": gpus,
        },
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "imagenet18", "mountPath": SCRATCH},
            {"name": "imagenet18-config", "mountPath": _CONFIG},
        ],
    }
    spec: Manifest = {
        "subdomain": name,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "containers": [container],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shm}},
            {"name": "imagenet18-config", "configMap": {"name": name}},
        ],
    }
    if plan.budget:  # from a pod's own start, for one that hangs or cannot pull its image
        most = plan.budget.seconds + seconds_in(options.start_timeout) + GRACE_SECONDS
        spec["activeDeadlineSeconds"] = math.ceil(most)
    return _overlaid(merge(_base_template(options, run_id, fleet.on_gpu), {"spec": spec}), options)


def _base_template(options: KubernetesOptions, run_id: str, on_gpu_nodes: bool) -> Manifest:
    container: Manifest = {
        "name": CONTAINER,
        "image": options.image,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec: Manifest = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [{"name": name, "emptyDir": {}} for name in ("shm", "imagenet18")],
    }
    if on_gpu_nodes:
        spec["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    if options.volume:
        access = {} if uses_volume(options) else {"readOnly": True}
        container["volumeMounts"] = [{"name": "volume", "mountPath": VOLUME, **access}]
        claim = {"claimName": options.volume, **access}
        spec["volumes"].append({"name": "volume", "persistentVolumeClaim": claim})
    # Istio's sidecar can hang the rendezvous, and would keep the pod from ending.
    labels = {ID_LABEL: run_id, "sidecar.istio.io/inject": "false"}
    return {"metadata": {"labels": labels}, "spec": spec}


def _overlaid(template: Manifest, options: KubernetesOptions) -> Manifest:
    merged: Manifest = merge(template, json.loads(options.pod_overlay or "{}"))
    return merged


def _metadata(
    options: KubernetesOptions, name: str, run_id: str, labels: dict[str, str]
) -> Manifest:
    namespace = {"namespace": options.namespace} if options.namespace else {}
    ours = {"app.kubernetes.io/managed-by": "imagenet18", ID_LABEL: run_id}
    return {"name": name, **namespace, "labels": ours | labels}


def _literal(text: str) -> str:
    """Escapes a word of a container's command, in which Kubernetes expands $(NAME)."""
    return text.replace("$", "$$")


def _base64(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}
