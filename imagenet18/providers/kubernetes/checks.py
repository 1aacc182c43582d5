"""Asks the cluster whether it would take the Job and its pods. It changes nothing."""

import json
import shutil
from typing import Any, NamedTuple

from imagenet18.errors import Error
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.providers.deploy import check_wheelhouse
from imagenet18.providers.kubernetes.kubectl import Kubectl
from imagenet18.providers.kubernetes.manifests import (
    GPU,
    SECRET_VERBS,
    Manifest,
    manifests,
    transfer_pod,
    uses_volume,
)
from imagenet18.providers.kubernetes.options import KubernetesOptions
from imagenet18.store import open_store

NEEDS_STORAGE = "give --volume CLAIM or --output s3://BUCKET/PREFIX"
ROLE_FIX = "`imagenet18 doctor --rbac-role` prints the role that you need"


class Cluster(NamedTuple):
    context: str | None
    namespace: str
    exclusive: bool  # the volume can be mounted on one node at a time
    refuses_secret: bool  # so the pods cannot get the key to a compile cache in a bucket


def run_checks(plan: Plan, options: KubernetesOptions) -> tuple[list[Finding], Cluster | None]:
    if not shutil.which("kubectl"):
        return [Finding("kubectl", "failure", "there is none on this computer", "install it")], None
    kubectl = Kubectl(options.context, options.namespace)
    objects = manifests(plan, options, "0" * 12, dict.fromkeys(options.secret, "-"))
    tried = kubectl.attempt("create", "--dry-run=server", "-o", "json", objects=objects)
    if tried.status:
        return [Finding("job", "failure", tried.message, _fix_for(tried.message))], None
    namespace = json.JSONDecoder().raw_decode(tried.stdout.decode())[0]
    namespace = namespace.get("items", [namespace])[0]["metadata"]["namespace"]
    # Inside a pod there may be no context.
    context = (
        options.context or kubectl.attempt("config", "current-context").stdout.decode().strip()
    )
    template = objects[-1]["spec"]["template"]
    volume, exclusive = _check_volume(kubectl, plan, options)
    pods = _check_pod(kubectl, template)
    if not pods and uses_volume(options):
        pods = _check_pod(kubectl, transfer_pod(options, plan.fleet.nodes[0].python, "", "0" * 12))
    secret = _check_secret(kubectl) if plan.signs_compile_cache and not options.secret else []
    return [
        Finding("job", "ok", f"{context or 'the cluster'} would take it, in {namespace}"),
        *pods,
        *_check_nodes(kubectl, plan, template),
        *volume,
        *secret,
        *_check_output(options),
        *check_wheelhouse(options.wheelhouse),
    ], Cluster(context or None, namespace, exclusive, bool(secret))


def _fix_for(message: str) -> str:
    if "cannot create resource" in message:
        return ROLE_FIX
    if "exceeded quota" in message:
        return "delete what the namespace no longer needs, or ask for a larger quota"
    if "is invalid" in message or "BadRequest" in message:
        return "correct --pod-overlay, if you gave one; the Job needs Kubernetes 1.29 or newer"
    return "check --context and --namespace"


def _check_pod(kubectl: Kubectl, template: Manifest) -> list[Finding]:
    """A Job is accepted even if its pods would not be, so one is tried by itself."""
    metadata = template["metadata"] | {"name": "imagenet18-check"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    tried = kubectl.attempt("create", "--dry-run=server", objects=[pod])
    if not tried.status:
        return []
    if "exceeded quota" in tried.message:
        return [Finding("quota", "warning", tried.message, "the Job will wait until there is room")]
    fix = ROLE_FIX if "cannot create resource" in tried.message else "set it with --pod-overlay"
    return [Finding("pod", "failure", tried.message, fix)]


def _check_secret(kubectl: Kubectl) -> list[Finding]:
    """Tries the Secret that carries the compile cache's key. A run can do without both."""

    def warning(cause: str, fix: str) -> list[Finding]:
        detail = f"every run compiles cold, since the cache's key needs a Secret, and {cause}"
        return [Finding("secret", "warning", detail, fix)]

    for verb in SECRET_VERBS:
        if kubectl.attempt("auth", "can-i", verb, "secrets").status:
            return warning(f"you may not {verb} one", ROLE_FIX)
    tried = kubectl.attempt("create", "secret", "generic", "imagenet18-check", "--dry-run=server")
    if tried.status:
        return warning(f"the cluster says: {tried.message}", _fix_for(tried.message))
    return []


def _check_nodes(kubectl: Kubectl, plan: Plan, template: Manifest) -> list[Finding]:
    """Only warns, since an autoscaler may add nodes. Many users may not list them."""
    each = int(template["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 0))
    if not each:
        return []
    path = "jsonpath={.items[*].status.allocatable.nvidia\\.com/gpu}"
    listed = kubectl.attempt("get", "nodes", "-o", path)
    if listed.status:
        return []
    room = sum(int(count) // each for count in listed.stdout.split() if count.isdigit())
    if room >= plan.fleet.machines:
        return []
    detail = (
        f"even with no other work, the nodes have GPUs for {room} of the {plan.fleet.machines} pods"
    )
    return [Finding("gpus", "warning", detail, "it can start only if the cluster grows")]


def _check_volume(
    kubectl: Kubectl, plan: Plan, options: KubernetesOptions
) -> tuple[list[Finding], bool]:
    def failure(detail: str, fix: str) -> tuple[list[Finding], bool]:
        return [Finding("volume", "failure", detail, fix)], False

    if not (options.volume or options.output):
        return failure("the results would be lost with the pods", NEEDS_STORAGE)
    if (options.wheelhouse or "").startswith("/") and not uses_volume(options):
        return failure(
            "--wheelhouse is uploaded to the volume, which --output leaves unwritten",
            "give node:PATH",
        )
    if not options.volume:
        return [], False
    found = kubectl.attempt("get", "pvc", options.volume, "-o", "json")
    if found.status:
        return failure(
            found.message,
            ROLE_FIX if "Forbidden" in found.message else "give a claim of this namespace",
        )
    modes = set(json.loads(found.stdout)["spec"]["accessModes"])
    if uses_volume(options) and modes == {"ReadOnlyMany"}:
        return failure(f"{options.volume} is read-only", "add --output s3://BUCKET/PREFIX")
    exclusive = not modes & {"ReadWriteMany", "ReadOnlyMany"}
    detail = f"{options.volume} is {' and '.join(sorted(modes))}"
    if exclusive and plan.fleet.machines > 1:
        level: Any = "failure" if "ReadWriteOncePod" in modes else "warning"
        return [
            Finding(
                "volume",
                level,
                f"{detail}, so pods on other nodes cannot mount it",
                "give a ReadWriteMany claim",
            )
        ], True
    return [Finding("volume", "ok", detail)], exclusive


def _check_output(options: KubernetesOptions) -> list[Finding]:
    if not options.output:
        return []
    try:
        open_store(options.output, options.profile, options.region).has("runs")
    except Error as error:
        return [Finding("output", "failure", error.problem, "give a bucket that you can write")]
    return [Finding("output", "ok", options.output)]
