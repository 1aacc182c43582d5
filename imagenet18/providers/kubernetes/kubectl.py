"""Calls kubectl, which brings the user's contexts and login plug-ins with it."""

import json
from dataclasses import dataclass
from typing import Any

from imagenet18.errors import Error, UnreachableError
from imagenet18.providers.kubernetes.overlay import CONTAINER
from imagenet18.remote.connection import LocalConnection, Result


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
        if (result := self.attempt(*words)).status:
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
