"""Runs a scheduled node's set-up commands in the background: packages, its check, the data."""

import json
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from imagenet18.agent.redaction import redact
from imagenet18.errors import Error
from imagenet18.pdeathsig import die_with_parent
from imagenet18.text import describe_exit


class Step(NamedTuple):
    name: str
    argv: list[str]
    stdin: bytes = b""
    fix: str = ""
    logged: bool = False  # its progress goes to the node's log, unredacted


class SetupSteps:
    def __init__(self, steps: list[Step], secrets: Iterable[str]) -> None:
        self.ready = False
        self._problem: str | None = None
        threading.Thread(target=self._run, args=(steps, list(secrets)), daemon=True).start()

    def problem(self) -> str | None:
        return self._problem

    def _run(self, steps: list[Step], secrets: list[str]) -> None:
        try:
            for step in steps:
                run_step(step, secrets)
        except (Error, OSError) as error:
            time.sleep(1)  # if the scheduler's SIGTERM ended the step, the agent acts on that first
            self._problem = str(error)
        else:
            self.ready = True


def run_step(step: Step, secrets: list[str]) -> None:
    done = subprocess.run(
        step.argv,
        input=step.stdin,
        stdout=subprocess.PIPE,
        stderr=None if step.logged else subprocess.PIPE,
        preexec_fn=die_with_parent,
    )
    if not done.returncode:
        return
    with suppress(ValueError, KeyError, TypeError):  # a tool of the trainer's answers in JSON
        answer = json.loads(done.stdout.strip().rpartition(b"\n")[2])
        raise Error(answer["problem"], answer["fix"])
    said = redact(done.stderr or done.stdout, secrets).decode(errors="replace").strip()
    last = "\n".join(said.splitlines()[-10:])
    raise Error(
        f"{step.name} {describe_exit(done.returncode)}" + (f": {last}" if last else ""), step.fix
    )
