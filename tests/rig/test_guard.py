"""Debian's Python has a sitecustomize of its own, which must not hide the network guard."""

import shlex
import subprocess
import sys

from imagenet18.remote.endpoint import Endpoint, openssh_command
from tests.rig.sandbox import LOGIN, PYTHON
from tests.support.cli import GUARD

PRINT_PATH = "import sys; print(sys.modules['sitecustomize'].__file__)"


def test_processes_that_tests_start_load_the_guard():
    found = subprocess.check_output([sys.executable, "-c", PRINT_PATH], text=True)
    assert found.strip() == str(GUARD / "sitecustomize.py")


def test_the_python_on_a_host_loads_the_guard(hosts):
    host = hosts.add()
    key, known_hosts = (str(hosts.ssh_folder / name) for name in ("id_ed25519", "known_hosts"))
    ssh = openssh_command(Endpoint(host.address, host.port, LOGIN, key, known_hosts))
    command = [*ssh, shlex.join([PYTHON, "-c", PRINT_PATH])]
    assert subprocess.check_output(command, text=True).strip() == str(GUARD / "sitecustomize.py")


def test_the_guard_knows_where_ssh_would_connect(tmp_path):
    (tmp_path / "config").write_text("Host gpu\n HostName 127.0.0.9\n")
    ask = "import sitecustomize, sys; print(sitecustomize.destination_of(sys.argv[1:]))"
    ssh = ["ssh", "-N", "-F", tmp_path / "config", "gpu"]
    assert subprocess.check_output([sys.executable, "-c", ask, *ssh]) == b"127.0.0.9\n"
