"""A scheduler with a queue and no SSH, as one file. The tests add it to a copy of the package.

A job waits while the file `hold` is in the state folder. Then each node's agent runs in the
foreground, checks its node, and finds the master through the shared file system.
"""

import io
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass, replace

from imagenet18 import bundle
from imagenet18.formats.job import state_name, stop_name
from imagenet18.formats.states import NodeStatus, State
from imagenet18.formats.transitions import Queued
from imagenet18.paths import home
from imagenet18.plan.fleet import Finding, Fleet, NodeConfig
from imagenet18.plan.options import Options, option
from imagenet18.providers.base import Provider
from imagenet18.store.folder import FolderStore

WAIT = 'while [ -e "$1" ] && [ ! -e "$2" ]; do sleep 0.1; done; exec "$0" -m imagenet18.agent run'


@dataclass(frozen=True)
class QueueOptions(Options):
    lane: str = option("normal", "The queue to wait in.", "NAME")


class QueueProvider(Provider):
    options_type = QueueOptions
    poll_seconds = 0.2

    def plan(self, spec):
        nodes = (NodeConfig(sys.executable, interface="lo"),) * (self.options.machines or 1)
        return Fleet("a queue", nodes, 1, False, ("wait in the queue",), "compiled", "queue")

    def check(self, plan):
        return [Finding("lane", "ok", self.options.lane)], None

    def submit(self, job, run, log):
        store = run.folder / "store"
        store.mkdir(exist_ok=True)
        for each in job.node_jobs(run.record):
            folder = run.folder / "work" / str(each.node)
            for archive, place in (
                (bundle.archive(), ""),
                (job.plan.workload.code.archive, "code"),
            ):
                with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                    tar.extractall(folder / place)
            (run.folder / "work/shared").mkdir(exist_ok=True)
            if not (folder / "results").exists():
                (folder / "results").symlink_to("../shared")
            argv = [
                "sh",
                "-c",
                WAIT,
                sys.executable,
                home() / "hold",
                store / stop_name(each.attempt),
            ]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            task = subprocess.Popen(
                argv, cwd=folder, stdin=subprocess.PIPE, start_new_session=True, **quiet
            )
            with task.stdin:
                task.stdin.write(replace(each, upload_to=str(store)).encode())
        run.apply(Queued("it has just been submitted"))

    def poll(self, run):
        waiting = NodeStatus(State.QUEUED, time.time(), note=f"lane {self.options.lane} is busy")
        stored = [self.results(run, n).read(state_name(n)) for n in range(run.record.machines)]
        statuses = [NodeStatus.decode(raw) if raw else waiting for raw in stored]
        return [each if each.attempt == run.record.attempt else waiting for each in statuses]

    def results(self, run, rank):
        return FolderStore(run.folder / "store")

    def cancel(self, run, graceful, log):
        self.results(run, 0).write(stop_name(run.record.attempt), b"stop")
        for folder in [] if graceful else (run.folder / "work").glob("[0-9]*"):
            subprocess.run([sys.executable, "-m", "imagenet18.agent", "kill"], cwd=folder)
