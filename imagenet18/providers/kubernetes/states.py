"""Reads a Job's state from its conditions, its pods and its events. A stuck Job has not failed."""

from datetime import datetime
from typing import Any, NamedTuple

from imagenet18.formats.job import INCOMPLETE_STATUS, RESTART_STATUS
from imagenet18.providers.kubernetes.options import CONTAINER
from imagenet18.providers.scheduler import JobState

Object = dict[str, Any]

_INDEX = "batch.kubernetes.io/job-completion-index"
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_BROKEN = (*_NO_IMAGE, "CreateContainerConfigError", "CreateContainerError")


class Snapshot(NamedTuple):
    job: Object | None
    pods: list[Object]  # the Job's, oldest first

    def running_pod(self, rank: int | None = None) -> str | None:
        """Returns the name of a pod whose container runs; by preference, one that is staying."""
        running = [p for p in self.pods if "running" in _state(p) and rank in (None, _rank(p))]
        running.sort(key=lambda pod: ("deletionTimestamp" in pod["metadata"], _rank(pod)))
        return running[0]["metadata"]["name"] if running else None

    @property
    def has_run(self) -> bool:
        """False only if it is certain that no container has started."""
        status = self.job.get("status", {}) if self.job else {}
        counted = sum(status.get(key, 0) for key in ("failed", "succeeded", "terminating"))
        started = any(
            "running" in state
            or state.get("terminated", {}).get("reason") not in (None, "StartError")
            for state in map(_state, self.pods)
        )
        return not self.job or started or counted > len(self.pods)

    @property
    def lacks_pods(self) -> bool:
        """Whether the Job should have made more pods, so that its events may say why not."""
        spec = self.job["spec"] if self.job else {}
        present = {_rank(pod) for pod in self.pods if pod["status"]["phase"] != "Failed"}
        return bool(spec) and not spec.get("suspend") and len(present) < spec["completions"]

    def broken_for(self, now: float) -> float:
        """Returns how long a pod has held its place with a container that cannot start."""
        broken = [
            pod for pod in self.pods if _state(pod).get("waiting", {}).get("reason") in _BROKEN
        ]
        since = (datetime.fromisoformat(pod["status"]["startTime"]).timestamp() for pod in broken)
        return now - min(since, default=now)


def job_state(snapshot: Snapshot, events: list[Object]) -> JobState:
    job = snapshot.job
    if not job:
        running = snapshot.running_pod()
        return JobState("running") if running else JobState("ended", "its Job no longer exists")
    conditions = {
        c["type"]: c for c in job.get("status", {}).get("conditions", []) if c["status"] == "True"
    }
    if ending := conditions.get("Failed") or conditions.get("Complete"):
        return _ending(snapshot.pods, ending.get("message") or ending["type"])
    if conditions.keys() & {"FailureTarget", "SuccessCriteriaMet"}:  # its pods are ending
        return JobState("running")
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        return JobState(
            "waiting",
            f"Kueue has not admitted it from {queue}" if queue else "its Job is suspended",
        )
    newest = {_rank(pod): pod for pod in snapshot.pods}
    ranks = range(job["spec"]["completions"])
    reasons = [(n, why) for n in ranks if (why := _why_waiting(newest.get(n), events))]
    if not reasons:
        return JobState("running")
    rank, why = reasons[0]
    started = len(ranks) - len(reasons)
    return JobState(
        "waiting",
        f"pod {rank} {why}" + (f"; {started} of {len(ranks)} have started" if started else ""),
    )


def why_pending(pod: Object) -> str:
    """Says why a pod's container has not started, after the pod's name."""
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"cannot be scheduled: {condition.get('message', condition.get('reason'))}"
    waiting = _state(pod).get("waiting", {})
    if waiting.get("reason") in _NO_IMAGE:
        image = next(c["image"] for c in pod["spec"]["containers"] if c["name"] == CONTAINER)
        return f"cannot get the image {image}: {waiting.get('message', waiting['reason'])}"
    if waiting.get("reason") in _BROKEN:
        return f"cannot start: {waiting.get('message', waiting['reason'])}"
    return "is starting" if pod["spec"].get("nodeName") else "waits for a node"


def has_given_up(pod: Object) -> bool:
    """Whether a pod has ended, or is not likely to start."""
    ended = pod["status"]["phase"] in ("Failed", "Succeeded")
    return ended or _state(pod).get("waiting", {}).get("reason") in _BROKEN


def why_ended(pod: Object) -> str:
    ended = _state(pod).get("terminated", {})
    if ended.get("reason") == "OOMKilled":
        return (
            "ran out of memory (OOMKilled)\nFix: raise the limit in --pod-overlay; /dev/shm counts"
        )
    said = (ended.get("message") or pod["status"].get("message") or "").strip()
    how = f"exited with status {ended['exitCode']}" if ended else "failed"
    return f"{how}: {said}" if said else how


def _why_waiting(pod: Object | None, events: list[Object]) -> str | None:
    if pod and pod["status"]["phase"] in ("Running", "Succeeded"):
        return None
    if pod and pod["status"]["phase"] != "Failed":
        return why_pending(pod)
    if refusal := max(events, key=lambda event: event.get("lastTimestamp") or "", default=None):
        return f"cannot be created: {refusal['message'].removeprefix('Error creating: ')}"
    return "is being replaced" if pod else "is being created"


def _ending(pods: list[Object], message: str) -> JobState:
    """Blames a pod that ended the Job before those that were ended with it."""

    def exit_status(pod: Object) -> int | None:
        status: int | None = _state(pod).get("terminated", {}).get("exitCode")
        return status

    failed = [pod for pod in pods if pod["status"]["phase"] == "Failed"]
    failed = sorted(failed, key=lambda pod: exit_status(pod) != RESTART_STATUS)
    if not failed:
        return JobState("ended", f"its Job ended: {message}")
    last = failed[-1]
    at_fault = exit_status(last) not in (None, RESTART_STATUS, INCOMPLETE_STATUS)
    return JobState("ended", f"its Job ended: pod {_rank(last)} {why_ended(last)}", at_fault)


def _rank(pod: Object) -> int:
    return int(pod["metadata"]["annotations"][_INDEX])


def _state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})
