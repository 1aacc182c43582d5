"""Runs Slurm's commands on the login node, and reads what they say of a job."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from imagenet18.errors import UnreachableError
from imagenet18.providers.slurm.options import Flags
from imagenet18.providers.slurm.script import clean_environment
from imagenet18.remote.connection import Connection, Result

_MARK = "imagenet18|"  # tells our lines from a site's banners
_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "STOPPED")
_NEVER = "it can never start: "
_REASONS = {
    "None": "the scheduler has not looked at it yet",
    "Resources": "it is next, and waits for nodes to come free",
    "Priority": "other jobs come first",
    "BeginTime": "it was requeued or told to begin later, and must wait",
    "Dependency": "it waits for another job",
    "DependencyNeverSatisfied": _NEVER + "the job that it depends on has failed",
    "JobHeld.*|.*held": "it is held, until `scontrol release`",
    "ReqNodeNotAvail.*|Nodes required.*": "nodes that it needs are down, drained or reserved",
    "Reservation": "its reservation has not begun",
    "Partition(Down|Inactive)": "its partition is closed",
    "PartitionTimeLimit": _NEVER + "its time limit is over the partition's",
    "PartitionNodeLimit": _NEVER + "the partition does not allow this many nodes",
    "PartitionConfig|BadConstraints": _NEVER + "no node has what it asks for",
    "Invalid(Account|QOS)|(Account|QOS)NotAllowed": _NEVER + "its account or QOS is not allowed",
    "(QOS|Assoc)(Max.*Per(Job|Node).*|Min.*)": _NEVER + "it is outside the site's limits for a job",
    "(QOS|Assoc|Max).*": "you or your account are at one of the site's limits",
}
_ENDINGS = {
    "TIMEOUT": "met its time limit",
    "NODE_FAIL": "lost a node",
    "PREEMPTED": "was preempted",
    "OUT_OF_MEMORY": "ran out of memory; ask for more with --sbatch=--mem=SIZE",
    "CANCELLED": "was cancelled",
    "FAILED": "failed",
}


class JobId(NamedTuple):
    number: str
    cluster: str | None

    def __str__(self) -> str:
        return ";".join(filter(None, self))

    @property
    def clusters(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []


class SlurmJob(NamedTuple):
    id: JobId
    state: str
    reason: str
    start: str

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING or self.state.startswith("REQUEUE")

    @property
    def is_active(self) -> bool:
        return self.is_waiting or self.state in _RUNNING

    def explain(self) -> str:
        """Says why it waits, or how it ended."""
        if not self.is_waiting:
            return f"job {self.id.number} {_ENDINGS.get(self.state, f'ended as {self.state}')}"
        plain = (words for pattern, words in _REASONS.items() if re.fullmatch(pattern, self.reason))
        why = next(plain, "it waits") if self.state == "PENDING" else f"it is {self.state.lower()}"
        start = f"; expected to start at {self.start}" if self.start[:1].isdigit() else ""
        return (
            f"{why} (job {self.id.number}, {self.reason}){start if self.state == 'PENDING' else ''}"
        )


class LoginNode:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def shell(
        self, line: str, flags: Flags, stdin: bytes = b"", secrets: Mapping[str, str] = {}
    ) -> Result:
        """Runs a line of bash. The secrets come on standard input, so no command line has them."""
        if secrets:
            exports = (f"export {name}={shlex.quote(value)}\n" for name, value in secrets.items())
            line, stdin = f'eval "$(cat)"\n{line}', os.fsencode("".join(exports))
        script = f"{clean_environment(flags)}\n{line}"
        return self.connection.run(with_slurm(script), None, stdin, timeout=180)

    def table(self, argv: list[str], columns: str) -> list[list[str]]:
        """Returns the rows of squeue or sinfo."""
        result = self.shell(shlex.join([*argv, "-h", "-o", _MARK + columns]), {})
        if result.status and b"Invalid job id" not in result.stderr:
            raise UnreachableError(f"{argv[0]} failed: {result.message}")
        lines = result.stdout.decode(errors="replace").splitlines()
        rows = (line.removeprefix(_MARK) for line in lines if line.startswith(_MARK))
        return [row.split("|", columns.count("|")) for row in rows]

    def find(self, job: JobId, run_id: str) -> SlurmJob | None:
        """Returns None if Slurm has forgotten the job, or has given its number to another."""
        squeue = ["squeue", "-t", "all", "-j", job.number, *job.clusters]
        for state, reason, start, folder in self.table(squeue, "%T|%r|%S|%Z"):
            if folder.endswith(f"/{run_id}"):
                return SlurmJob(job, state, reason, start)
        return None

    def active_jobs(self, run_id: str, cluster: str | None) -> list[SlurmJob]:
        """Lists the user's jobs that were submitted from the run's folder, whatever their ids."""
        squeue = ["squeue", "--me", "--all", *JobId("", cluster).clusters]
        return [
            SlurmJob(JobId(number, cluster), state, "", "")
            for number, state, folder in self.table(squeue, "%i|%T|%Z")
            if folder.endswith(f"/runs/{run_id}")
        ]


def with_slurm(script: str) -> list[str]:
    """Returns the command that runs lines of bash. Some sites have Slurm in login shells only."""
    shell = 'command -v squeue >/dev/null && exec bash -c "$0"; exec bash -lc "$0"'
    return ["sh", "-c", shell, script]


def last_job_id(output: bytes) -> JobId | None:
    """Finds the last id in what `sbatch --parsable` has printed."""
    found = re.findall(r"(?m)^(\d+)(?:;(\S+))?\s*$", output.decode(errors="replace"))
    return JobId(found[-1][0], found[-1][1] or None) if found else None
