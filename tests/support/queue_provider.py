"""A scheduler with a queue and no SSH, as one file. The tests add it to a copy of the package.

A job waits while the file `hold` is in the state folder. Then it runs an agent for each node.
"""

import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from os import killpg
from signal import SIGKILL

from imagenet18.declarations import option
from imagenet18.formats.transitions import Queued
from imagenet18.paths import home
from imagenet18.plan.fleet import Finding
from imagenet18.providers.deploy import Deployment
from imagenet18.providers.scheduler import (
    JobState,
    SchedulerOptions,
    SchedulerProvider,
    batch_job,
)
from imagenet18.remote.connection import LocalConnection
from imagenet18.store.folder import FolderStore

JOB = """
while [ -e "$1" ]; do sleep 0.1; done
echo running >"$3"
for rank in $(seq 0 "$2"); do
  "$0" -m imagenet18.agent.batch "$rank" localhost localhost 29500 <job.json &
done
wait
echo ended >"$3"
"""


def state_file(run):
    """Each job has its own, since the one before may still be exiting."""
    return run.folder / f"job/state-{run.record.job}"


@dataclass(frozen=True)
class QueueOptions(SchedulerOptions):
    lane: str = option("normal", "The queue to wait in.", "NAME")


class QueueProvider(SchedulerProvider):
    options_type = QueueOptions
    poll_seconds = 0.2
    longest_pause = 1

    def plan(self, spec):
        return self.fleet(spec, "in a queue", sys.executable, submission=("wait in the queue",))

    def check(self, plan):
        return [Finding("lane", "ok", self.options.lane)], None

    def submit(self, launch, run, log):
        folder = run.folder / "job"
        shared = self.allocate(launch.plan, run, str(run.folder), str(folder), "this computer")
        job = batch_job(launch.plan, "cache", 60, shared_folder=".")
        deployment = Deployment(launch.plan, job, run, lambda _: LocalConnection(), [shared])
        deployment.send_agent()
        deployment.send_code()
        (folder / "job.json").write_bytes(job.encode())
        state_file(run).write_text("waiting")
        last_rank = str(run.record.machines - 1)
        argv = ["sh", "-c", JOB, sys.executable, home() / "hold", last_rank, state_file(run)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        shell = subprocess.Popen(argv, cwd=folder, start_new_session=True, **quiet)
        (folder / "pid").write_text(str(shell.pid))
        run.apply(Queued("it has just been submitted"))

    def reconcile_job(self, run):
        phase = state_file(run).read_text().strip() or "running"
        return JobState(phase, f"lane {self.options.lane} is busy" if phase == "waiting" else "")

    def end_job(self, run):
        if self.reconcile_job(run).phase != "ended":
            with suppress(ProcessLookupError):
                killpg(int((run.folder / "job/pid").read_text()), SIGKILL)
            state_file(run).write_text("ended")

    def results(self, run, rank):
        return FolderStore(run.folder / "job/results")
