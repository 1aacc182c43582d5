"""The real command line, in a home of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from imagenet18.formats import event_types

ROOT = Path(__file__).parents[2]
GUARD = ROOT / "tests/rig/guard"
# Freed tensors stay with the process, in huge pages: fresh pages are slow to get in a VM.
MALLOC_TUNING = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", f"mmap_threshold={1 << 30}", f"trim_threshold={1 << 30}")
)


def wait_for(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if found := condition():
            return found
        assert time.monotonic() < deadline, "the condition never held"
        # Sleep twice as long as the check took, so that polling uses at most a third of a core.
        time.sleep(max(pause, 2 * (time.monotonic() - began)))


def read_events(folder, kind):
    return [event for event in event_types.read_events(Path(folder)) if event["kind"] == kind]


class Cli:
    def __init__(self, folder, program=(sys.executable, "-m", "imagenet18")):
        self.folder = folder
        self.program = program
        self.home = folder / "state"
        folder.mkdir(exist_ok=True)
        theirs = ("AWS_", "SSH_", "XDG_", "IMAGENET18_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(theirs)} | {
            "HOME": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "IMAGENET18_HOME": str(self.home),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def __call__(self, *arguments, status=0, **options):
        argv = [*self.program, *map(str, arguments)]
        options.setdefault("input", "")
        done = subprocess.run(
            argv,
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=500,
            **options,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr or "--debug" in argv, done.stderr
        return done

    def json(self, *arguments, **options):
        split = arguments.index("--") if "--" in arguments else len(arguments)
        return json.loads(self(*arguments[:split], "--json", *arguments[split:], **options).stdout)

    def error(self, *arguments, status=2):
        return self(*arguments, status=status).stderr

    def spawn(self, *arguments):
        """Starts the command with no fork server, so that its processes are as a user's are."""
        return subprocess.Popen(
            [*self.program, *map(str, arguments)],
            cwd=self.folder,
            env={name: value for name, value in self.env.items() if name != "FORK_SERVERS"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def node_folder(self, run, node):
        return self.home / "runs" / run / "nodes" / str(node)

    def wait_for_event(self, run, kind):
        return wait_for(lambda: read_events(self.node_folder(run, 0) / "results", kind))

    def pid(self, run, node, lock):
        path = self.node_folder(run, node) / lock
        wait_for(path.exists)
        return int(path.read_text())

    def processes(self):
        """Every live process that descends from this command line."""
        mark = f"IMAGENET18_HOME={self.home}\0".encode()
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in environment.read_bytes():
                    found.append(int(environment.parent.name))
        return found

    def end_leftovers(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
