"""A machine within this one: its own mounts and processes, and a network with no way out.

Everything in it ends when it is closed, or when the process that made it dies.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.rig.sandbox import find

UNSHARE = ("unshare", "--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc")
ENTER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("enter.py")))
# The first process, whose end is the end of all. It reaps orphans until its input ends, even
# while the script still runs, whose exit status it prints.
INIT = """
(
trap 'echo $?' EXIT
set -e
(
{script}
) >&2
) </dev/null &
read -r _ || true
"""


def why_not(*programs):
    """The reason that this machine cannot make namespaces to run `programs` in, if it cannot."""
    if sys.platform != "linux" or os.getuid() != 0:
        return "a cluster needs Linux, and root"
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not find(name)]:
        return f"{' and '.join(missing)} not found"
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return f"cannot make namespaces: {trial.stderr}" if trial.returncode else None


def output(argv, **options):
    """What a command prints. It must succeed."""
    argv = list(map(str, argv))
    options["input"] = options.get("input") or ""
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, f"{shlex.join(argv)}: {done.stdout}{done.stderr}"
    return done.stdout


class Namespaces:
    def __init__(self, folder, script, env, wrapper=()):
        """Runs the bash `script` in `folder`. What that starts in the background stays."""
        with (log := folder / "console.log").open("w") as console:
            self._process = subprocess.Popen(
                [*wrapper, *UNSHARE, "--kill-child", "bash", "-c", INIT.format(script=script)],
                cwd=folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=console,
                start_new_session=True,  # Ctrl-C must not cut the wrapper's cleaning up short
            )
        try:
            assert self._process.stdout.readline() == b"0\n", f"cannot start: {log.read_text()}"
        except BaseException:
            self.close()
            raise
        self.init = self._process.pid
        while Path(f"/proc/{self.init}/ns/pid").samefile("/proc/self/ns/pid"):
            self.init = int(Path(f"/proc/{self.init}/task/{self.init}/children").read_text())
        self.enter = (*ENTER, str(self.init))
        self.enter_network = (find("nsenter"), f"--net=/proc/{self.init}/ns/net")

    def close(self):
        """Ends everything inside, and returns the wrapper's exit status."""
        if self._process.returncode is None:
            # A line, since a fork of this process may hold the pipe open.
            self._process.communicate(b"\n", timeout=120)
        return self._process.returncode
