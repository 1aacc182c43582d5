"""Runs a command in new children of this process's cgroups (version 1): `cgroups.py COMMAND...`.

The command sees them as the root, and finds in CGROUPS a line for each: its controllers, and the
inode to know it by. They are removed when the command ends.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def current():
    """The folder of this process's cgroup, by the controllers of each hierarchy."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        controllers: Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}")
        for _, controllers, path in rows
        if controllers
    }


def make(group):
    group.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):  # which start empty, and then admit no process
        if (group / name).exists():
            (group / name).write_text((group.parent / name).read_text())
    if (group / "cpu.shares").exists():  # or all in it together would weigh as one process
        (group / "cpu.shares").write_text("4096")


def remove(group):
    deadline = time.monotonic() + 30
    while group.exists() and time.monotonic() < deadline:
        for folder, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):  # busy until its last process is gone
                Path(folder).rmdir()
        time.sleep(0.01)


def main(*command):
    groups = {name: path / f"test-rig-{os.getpid()}" for name, path in current().items()}

    def join():
        for group in groups.values():
            (group / "cgroup.procs").write_text(str(os.getpid()))

    try:
        for group in groups.values():
            make(group)
        listing = "\n".join(f"{name} {group.stat().st_ino}" for name, group in groups.items())
        env = os.environ | {"CGROUPS": listing}
        subprocess.run(["unshare", "--cgroup", *command], env=env, preexec_fn=join)
    finally:
        for group in groups.values():
            remove(group)
    if left := [str(group) for group in groups.values() if group.exists()]:
        sys.exit(f"could not remove {left}")


if __name__ == "__main__":
    main(*sys.argv[1:])
