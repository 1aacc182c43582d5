"""Runs kubectl, and through `kubectl exec` reaches the volume: in a training or a transfer pod."""

import atexit
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError
from imagenet18.polling import poll
from imagenet18.providers.kubernetes import states
from imagenet18.providers.kubernetes.manifests import Manifest
from imagenet18.providers.kubernetes.options import CONTAINER
from imagenet18.remote.connection import LocalConnection, Result
from imagenet18.remote.rpc_client import ProcessStream, RpcConnection, Stream
from imagenet18.text import warn

_START_SECONDS = 900  # an image with torch is many gigabytes
_UNSCHEDULED_SECONDS = 120
_NOTICE_SECONDS = 15
_RETRY_SECONDS = 15


@dataclass(frozen=True)
class Kubectl:
    context: str | None
    namespace: str | None

    def command(self, *words: str) -> list[str]:
        where = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{k}={value}" for k, value in where.items() if value), *words]

    def attempt(self, *words: str, objects: list[dict[str, Any]] | None = None) -> Result:
        """Runs a command, with any `objects` as its file. A failure is in the result."""
        argv = self.command("--request-timeout=30s", *words, *(["-f", "-"] if objects else []))
        stdin = (
            json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}) if objects else ""
        )
        try:
            return LocalConnection().run(argv, stdin=stdin.encode(), timeout=180)
        except Error as error:
            raise UnreachableError(error.problem) from error

    def run(self, *words: str) -> bytes:
        result = self.attempt(*words)
        if result.status:
            raise UnreachableError(f"kubectl {words[0]} failed: {result.message}")
        return result.stdout

    def get(self, *words: str) -> list[dict[str, Any]]:
        """Returns the objects that exist, of those named."""
        found = json.loads(self.run("get", *words, "--ignore-not-found", "-o", "json") or "{}")
        objects: list[dict[str, Any]] = found.get("items", [found] if found else [])
        return objects

    def delete(self, *words: str) -> None:
        self.run("delete", *words, "--ignore-not-found", "--wait=false")

    def shell(self, pod: str, line: str, tty: bool = False) -> list[str]:
        return self.command(
            "exec", "-it" if tty else "-i", pod, "-c", CONTAINER, "--", "sh", "-c", line
        )


class VolumeConnection(RpcConnection):
    """`training_pod` names a running pod of the Job. `transfer_pod` builds the other kind."""

    def __init__(
        self,
        kubectl: Kubectl,
        python: str,
        training_pod: Callable[[], str | None],
        transfer_pod: Callable[[str], Manifest],
    ) -> None:
        super().__init__("the volume", python)
        self._kubectl, self._training_pod, self._transfer_pod = kubectl, training_pod, transfer_pod
        self._own_pod: str | None = None
        self._used_training_pod = False
        atexit.register(self._clean_up)

    def ask(
        self, request: dict[str, Any], body: IO[bytes], answer: IO[bytes], timeout: float = 0
    ) -> dict[str, Any]:
        """Sends a request, and retries if it had a pod, since any pod may end or be evicted."""
        retries = poll(_RETRY_SECONDS)  # a generator, so its time counts from the first failure
        while True:
            try:
                return super().ask(request, body, answer, timeout)
            except UnreachableError:
                if not (self._used_training_pod or self._own_pod) or next(retries, None) is None:
                    raise

    def delete_own_pod(self) -> None:
        """Frees the volume and the quota that it holds, for the training pods."""
        if pod := self._own_pod:
            self.close()
            self._own_pod = None
            self._kubectl.delete("pod", pod)

    def _open(self, shell_line: str) -> Stream:
        self._used_training_pod = False
        if self._own_pod and not self._is_running(self._own_pod):  # it was evicted, say
            self._kubectl.delete("pod", self._own_pod)
            self._own_pod = None
        pod = self._own_pod
        if not pod:
            pod = self._training_pod()
            self._used_training_pod = bool(pod)
        return ProcessStream(
            self.name, self._kubectl.shell(pod or self._start_own_pod(), shell_line)
        )

    def _is_running(self, name: str) -> bool:
        return any(
            pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
            for pod in self._kubectl.get("pod", name)
        )

    def _start_own_pod(self) -> str:
        name, told = f"imagenet18-transfer-{secrets.token_hex(4)}", False
        self._own_pod, why = name, "did not start"
        try:
            made = self._kubectl.attempt("create", objects=[self._transfer_pod(name)])
            if made.status:
                raise UnreachableError(f"no pod could be made to reach the volume: {made.message}")
            for spent in poll(_START_SECONDS, longest_pause=2):
                found = self._kubectl.get("pod", name)
                if not found:
                    break
                pod = found[0]
                phase = pod["status"]["phase"]
                if phase == "Running":
                    return name
                why = states.why_pending(pod) if phase == "Pending" else states.why_ended(pod)
                unplaced = spent > _UNSCHEDULED_SECONDS and not pod["spec"].get("nodeName")
                if states.has_given_up(pod) or unplaced:
                    break
                if spent > _NOTICE_SECONDS and not told:
                    warn(f"Waiting for {name}, which reaches the volume: it {why}")
                    told = True
            raise UnreachableError(f"the pod that reaches the volume {why}")
        except BaseException:
            self._own_pod = None
            with ignoring(Error):
                self._kubectl.delete("pod", name)
            raise

    def _clean_up(self) -> None:
        with ignoring(Error):  # it ends by itself, and `down` deletes it
            self.delete_own_pod()
