"""A command that is handed to a fork server must behave as one that is not."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import wait_for

# The server with torch imported takes any module whose name begins so.
PROGRAM = """
import os, sys, time
print("torch" in sys.modules, os.getpid(), flush=True)
print(sys.argv[1:], os.environ["MINE"], os.getcwd(), sys.stdin.read(), file=sys.stderr)
time.sleep(float(sys.argv[1]))
sys.exit(3)
"""


def start(folder, seconds, **env):
    (folder / "training_probe.py").write_text(PROGRAM)
    argv = [sys.executable, "-m", "training_probe", str(seconds)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"MINE": "é"} | env
    return subprocess.Popen(argv, cwd=folder, env=env, text=True, **pipes)


@pytest.fixture(autouse=True)
def torch_server():
    if not list(Path(os.environ["FORK_SERVERS"]).glob("torch-*")):
        pytest.skip("a machine with a GPU has no such server")


@pytest.mark.parametrize(("env", "is_forked"), [({}, True), ({"PYTHONHASHSEED": "1"}, False)])
def test_it_gets_its_surroundings_unless_a_fork_could_not_have_them(tmp_path, env, is_forked):
    process = start(tmp_path, 0, **env)
    printed, said = process.communicate("input")
    assert (process.returncode, said) == (3, f"['0'] é {tmp_path} input\n")
    assert printed.split()[0] == str(is_forked)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork_too(tmp_path, number):
    with start(tmp_path, 999) as process:
        fork = Path("/proc", process.stdout.readline().split()[1])
        process.send_signal(number)
        assert process.wait() == -number
        wait_for(lambda: not fork.exists(), 30)
