"""Runs a job as a Kubernetes Job, with its results on a volume or in S3."""

import json
import secrets
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats.job import CACHE_LINK, log_name
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.states import STARTING
from imagenet18.formats.transitions import HandleChanged, Queued
from imagenet18.paths import home
from imagenet18.plan.fleet import Finding, Fleet, Spec, short_hash
from imagenet18.plan.options import Options, seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.polling import poll
from imagenet18.providers import data
from imagenet18.providers.base import Launch, Log, RunContext, User
from imagenet18.providers.deploy import Deployment, remove_folder
from imagenet18.providers.kubernetes import checks, manifests, states
from imagenet18.providers.kubernetes.kubectl import Kubectl, VolumeConnection
from imagenet18.providers.kubernetes.manifests import ID_LABEL, WORKDIR, uses_volume
from imagenet18.providers.kubernetes.options import KubernetesHandle, KubernetesOptions
from imagenet18.providers.scheduler import JobState, SchedulerProvider, batch_job
from imagenet18.store import is_url, open_store
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore
from imagenet18.text import warn

_DELETE_SECONDS = 90


class KubernetesProvider(SchedulerProvider):
    options: KubernetesOptions
    options_type = KubernetesOptions
    longest_pause = 10

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._python = options.python or "python3"
        self._connection: VolumeConnection | None = None

    def plan(self, spec: Spec) -> Fleet:
        options = self.options
        timeout = f"if only some pods start, they give up after {options.start_timeout}"
        place = options.output or (options.volume and f"the volume {options.volume}")
        return self.fleet(
            spec,
            "on Kubernetes" + (f" at {options.context}" if options.context else ""),
            self._python,
            submission=(
                "create a ConfigMap, any Secret, a headless Service and an Indexed Job",
                "install any missing Python packages in each pod",
                timeout,
                *([f"keep the results in {place}"] if place else []),
            ),
            data_cache=f"{WORKDIR if uses_volume(options) else CACHE_LINK}/data",
            compile_store=_compile_store(options, spec.resolved),
            ephemeral=True,
            notes=() if place else (f"To keep the results, {checks.NEEDS_STORAGE}.",),
        )

    def dry_run(self, plan: Plan) -> dict[str, Any]:
        run_id = plan.run_id or secrets.token_hex(6)
        blanks = manifests.secret_data(plan, dict.fromkeys(self.options.secret, ""), "")
        return {"manifests": manifests.manifests(plan, self.options, run_id, blanks)}

    def check(self, plan: Plan) -> tuple[list[Finding], checks.Cluster | None]:
        return checks.run_checks(plan, self.options)

    def permissions(self) -> dict[str, Any]:
        return manifests.role(self.options)

    def stage(self, plan: Plan, user: User) -> str | None:
        output = self.options.output
        root = f"{output.rstrip('/')}/data" if output else str(data.packs_folder())
        return data.stage(plan, user, root, profile=self.options.profile)

    def claim(self, plan: Plan, record: RunRecord) -> KubernetesHandle:
        cluster: checks.Cluster = plan.fleet.resolved
        earlier = KubernetesHandle.of(record)
        return KubernetesHandle(
            region=self.options.region if self.options.output else None,
            output=manifests.output_url(self.options, record.id),
            context=cluster.context,
            namespace=cluster.namespace,
            job=manifests.job_name(plan.run, record.id, plan.attempt),
            exclusive=cluster.exclusive,
            signs_cache=plan.signs_compile_cache,
            has_files=earlier.has_files or earlier.active,
            image=earlier.image,
        )

    def submit(self, launch: Launch, run: RunContext, log: Log) -> None:
        plan, kubectl, name = launch.plan, _kubectl(run), KubernetesHandle.of(run.record).job
        folder = manifests.run_folder(run.record.id)
        shared = self.allocate(plan, run, WORKDIR, folder, "the volume")
        if launch.previous and (earlier := KubernetesHandle.of(launch.previous)).active:
            self._delete_job(run, earlier)
        if uses_volume(self.options):
            self._upload(launch, run, shared, log)
        elif launch.previous:
            self.carry_over(run, self.results(run, 0))
        secret = manifests.secret_data(plan, launch.secrets, launch.signing_key)
        objects = manifests.manifests(plan, self.options, run.record.id, secret)
        _save(run, required=True, active=True)
        made = kubectl.attempt("create", objects=objects)
        if made.status:
            raise UsageError(f"Kubernetes refused the job: {made.message}")
        (created,) = kubectl.get("job", name)
        uid = created["metadata"]["uid"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
        patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
        kubectl.run("patch", *(f"{each['kind']}/{name}" for each in objects[:-1]), "-p", patch)
        log(f"Created job/{name}")
        run.apply(Queued("it has just been submitted"))

    def reconcile_job(self, run: RunContext) -> JobState:
        handle, kubectl, snapshot = KubernetesHandle.of(run.record), _kubectl(run), self._look(run)
        refusals = f"--field-selector=involvedObject.name={handle.job},reason=FailedCreate"
        state = states.job_state(
            snapshot, kubectl.get("events", refusals) if snapshot.lacks_pods else []
        )
        if self._connection and snapshot.running_pod():
            self._connection.delete_own_pod()
        if snapshot.broken_for(time.time()) > seconds_in(self.options.start_timeout):
            self.end_job(run)  # no agent runs there to give its GPUs up
            return JobState("ended", f"{state.reason}, so the Job was deleted", at_fault=True)
        return state

    def can_read_results_while_queued(self, run: RunContext) -> bool:
        return not uses_volume(self.options)

    def results(self, run: RunContext, rank: int) -> Store:
        handle = KubernetesHandle.of(run.record)
        if handle.output:
            return open_store(handle.output, self.options.profile, handle.region)
        if not (run.record.nodes and self._has_files(run)):
            return FolderStore(run.folder)
        return self._volume(run).files(run.record.nodes[0].results)

    def end_job(self, run: RunContext) -> None:
        self._has_files(run)  # which only the Job can tell
        handle = KubernetesHandle.of(run.record)
        # Saved first, since other commands assume that an active Job that is gone has run.
        _save(run, active=False)
        try:
            self._delete_job(run, handle)
        except BaseException:
            _save(run, active=handle.active)
            raise

    def release(self, run: RunContext, log: Log, wait: bool = True) -> bool:
        """Deletes the Job and finished transfer pods. Other pods may be another command's."""
        if not wait and self.reconcile_job(run).phase != "ended":
            return False
        if self._connection:
            self._connection.delete_own_pod()
        self.end_job(run)
        finished = "--field-selector=status.phase=Succeeded"
        _kubectl(run).delete("pods", "-l", f"{ID_LABEL}={run.record.id},!job-name", finished)
        return True

    def remove(self, run: RunContext, but: Collection[int] = ()) -> None:
        """Deletes the run's folder on the volume, and all of its pods, live ones too."""
        if uses_volume(self.options) and run.record.nodes and not but and self._has_files(run):
            folder = manifests.run_folder(run.record.id)
            try:
                remove_folder(self._volume(run), replace(run.record.nodes[0], folder=folder))
                _save(run, has_files=False)
            except UnreachableError as error:
                warn(f"Warning: {folder} is left on the volume: {error.problem}")
        _delete_pods(_kubectl(run), f"{ID_LABEL}={run.record.id}")

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        pod = self._look(run).running_pod(node.rank)
        if not pod:
            raise UsageError(f"{run.record.run}'s pod {node.rank} is not running")
        # The agent's folder has a random name, and is the working folder of process 1.
        return _kubectl(run).shell(pod, f"cd -P /proc/1/cwd; {action}", tty)

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        """Pins the context and the namespace, so that a resume checks the launch's cluster."""
        handle = KubernetesHandle.of(record)
        options = record.options | {"context": handle.context, "namespace": handle.namespace}
        return data.with_moved_pack(replace(record, options=options))

    def _look(self, run: RunContext) -> states.Snapshot:
        handle = KubernetesHandle.of(run.record)
        found = _kubectl(run).get("jobs,pods", "-l", f"{ID_LABEL}={run.record.id}")
        job = next((each for each in found if each["metadata"]["name"] == handle.job), None)
        pods = [
            each
            for each in found
            if each["kind"] == "Pod" and each["metadata"]["labels"].get("job-name") == handle.job
        ]
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        return states.Snapshot(job, pods)

    def _has_files(self, run: RunContext) -> bool:
        """False if the volume has nothing of the run, so that no pod need be started to look."""
        handle = KubernetesHandle.of(run.record)
        if handle.active and not handle.has_files and self._look(run).has_run:
            _save(run, has_files=True, image=self.options.image)
        return KubernetesHandle.of(run.record).has_files

    def _volume(self, run: RunContext) -> VolumeConnection:
        def training_pod() -> str | None:
            snapshot = self._look(run)
            waits = not snapshot.running_pod() and states.job_state(snapshot, []).phase == "waiting"
            if waits and KubernetesHandle.of(run.record).exclusive:
                raise UnreachableError(
                    "the volume can be on one node only, and is kept free for the waiting pod"
                )
            return snapshot.running_pod()

        def transfer_pod(name: str) -> manifests.Manifest:
            known = None if run.record.state in STARTING else KubernetesHandle.of(run.record).image
            options = replace(self.options, image=known or self.options.image)
            return manifests.transfer_pod(options, self._python, name, run.record.id)

        if not self._connection:
            self._connection = VolumeConnection(
                _kubectl(run), self._python, training_pod, transfer_pod
            )
        return self._connection

    def _upload(self, launch: Launch, run: RunContext, node: Node, log: Log) -> None:
        """Sends what the ConfigMap cannot hold. With nothing to send, it starts no pod."""
        plan, volume = launch.plan, self._volume(run)
        code = None if manifests.code_fits(plan) else plan.workload.code
        has_wheels = (self.options.wheelhouse or "").startswith("/")
        has_data = plan.data_source and not is_url(plan.data_source)
        has_past = launch.previous and (run.folder / log_name(0)).exists()
        if not (
            code
            or has_wheels
            or has_data
            or plan.workload.weights
            or has_past
            or self._has_files(run)
        ):
            return
        log("Uploading to the volume")
        made = volume.run(["mkdir", "-p", node.results])
        if made.status:
            raise UsageError(
                f"cannot write to the volume: {made.message}",
                "set a securityContext with --pod-overlay",
            )
        _save(run, has_files=True, image=self.options.image)
        deployment = Deployment(plan, batch_job(plan, WORKDIR, 0), run, lambda _: volume, [node])
        deployment.send_code()
        self.send_inputs(deployment, log)
        volume.delete_own_pod()

    def _delete_job(self, run: RunContext, handle: KubernetesHandle) -> None:
        """Deletes a Job with what it owns, and waits until its pods are gone."""
        kubectl = _kubectl(run)
        has_secret = self.options.secret or handle.signs_cache
        kinds = ["service", "configmap", "secret"] if has_secret else ["service", "configmap"]
        # Its pods are deleted apart, or each would first get the whole of its grace period.
        kubectl.delete(f"job/{handle.job}", "--cascade=orphan")
        kubectl.delete(*(f"{kind}/{handle.job}" for kind in kinds))
        for _ in poll(_DELETE_SECONDS, longest_pause=1, pause=0.1):
            if not kubectl.get("job", handle.job):
                break
        _delete_pods(kubectl, f"job-name={handle.job}")


def _compile_store(options: KubernetesOptions, cluster: checks.Cluster | None) -> str | None:
    """Returns where the compile cache is kept: beside the results."""
    if uses_volume(options):
        return f"{WORKDIR}/compiled"
    if not options.output or (cluster and cluster.refuses_secret):
        return None
    # The signing key is in the state folder, whose path tells apart those who share the bucket.
    return f"{options.output.rstrip('/')}/compiled/{short_hash(str(home()))}"


def _delete_pods(kubectl: Kubectl, label: str) -> None:
    for _ in poll(_DELETE_SECONDS):
        if not kubectl.get("pods", "-l", label):
            return
        kubectl.delete("pods", "-l", label, "--grace-period=1")
    warn(f"Warning: pods with {label} are still ending, perhaps on a node that does not answer")


def _kubectl(run: RunContext) -> Kubectl:
    handle = KubernetesHandle.of(run.record)
    return Kubectl(handle.context, handle.namespace)


def _save(run: RunContext, required: bool = False, **changes: Any) -> None:
    run.apply(HandleChanged(replace(KubernetesHandle.of(run.record), **changes)), required)
