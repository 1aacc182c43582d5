"""A host: a real OpenSSH server on a loopback address, in a bubblewrap sandbox.

It sees this machine read-only, with an /etc, /opt, /home and /run of its own. The commands that
would change a system are shims that only write down that they were called.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.support.cli import GUARD, MALLOC_TUNING, wait_for

LOGIN = "imagenet18"
PYTHON = "/opt/pytorch/bin/python"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SHIMMED = (
    *("poweroff", "shutdown", "halt", "reboot", "systemctl", "systemd-run", "loginctl", "sysctl"),
    *("sudo", "lsblk", "mdadm", "mkfs.ext4", "nvidia-smi"),
)
SHIM = """#!/bin/sh
# imagenet18 test shim
name=$(basename "$0")
echo "$name $*" >>/run/rig/calls
case $name in
  poweroff | shutdown) touch /run/rig/powered-off ;;
  sudo) shift; exec "$@" ;;
esac
"""
ISOLATION = (
    "--ro-bind / / --dev /dev --proc /proc --remount-ro /proc --unshare-user --uid 1000 --gid 1000 "
    "--unshare-pid --cap-drop ALL --die-with-parent"
)
# Nothing boots unless the sandbox is seen, from inside, to hold.
VERIFY = """
grep -q '^proc /proc proc ro' /proc/mounts && [ ! -w /proc/sys/kernel/hostname ] || exit 90
for program in "$@"; do grep -q 'imagenet18 test shim' "$program" || exit 91; done
"""


def find(program):
    return shutil.which(program, path=f"{SYSTEM_PATH}:{os.environ['PATH']}")


@cache
def why_not():
    """The reason that this machine cannot run hosts, if it cannot."""
    if missing := [name for name in ("bwrap", "sshd", "ssh-keygen") if not find(name)]:
        return f"{' and '.join(missing)} not found; scripts/test installs them where it can"
    trial = subprocess.run(
        [find("bwrap"), *ISOLATION.split(), "true"], capture_output=True, text=True
    )
    return f"bubblewrap cannot make a sandbox: {trial.stderr}" if trial.returncode else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_key(path, kind="ed25519"):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


class Sandbox:
    def __init__(
        self,
        folder,
        address,
        port,
        host_keys,
        authorized,
        *,
        boot=(),
        env=None,
        home=None,
        show=(),
        disk_bytes=None,
        settings=(),
    ):
        """`boot` holds commands to run first, `show` paths of this machine to leave visible, and
        `settings` lines that win over the rest of sshd's config.
        """
        self.folder, self.address, self.port = folder, address, port
        self.home = home or folder / "home"
        for path in (
            self.home / LOGIN,
            *(folder / n for n in ("etc/ssh", "run/rig", "tmp", "var")),
        ):
            path.mkdir(parents=True, exist_ok=True)
        shims = self._write_shims()
        self._write_python()
        self._write_etc(host_keys, authorized, env or {}, settings)
        private = {"etc": "/etc", "opt": "/opt", "run": "/run", "tmp": "/tmp", "var": "/var/lib"}
        mounts = [("--bind", folder / name, place) for name, place in private.items()]
        mounts.append(("--bind", self.home, "/home"))
        if (folder / "sys-class").exists():  # devices that the test has added
            mounts.append(("--ro-bind", folder / "sys-class", "/sys/class"))
        if disk_bytes:
            mounts.append(("--size", disk_bytes, "--tmpfs", f"/home/{LOGIN}/imagenet18-work"))
        visible = [
            "/etc/alternatives",
            "/etc/ld.so.cache",
            sys.base_prefix,
            sys.prefix,
            GUARD,
            *show,
        ]
        mounts += [("--ro-bind-try", path, path) for path in visible]
        mounts += [("--ro-bind", folder / "opt/shims/poweroff", path) for path in shims]
        script = [VERIFY, *map(shlex.join, boot), f"{find('sshd')} -D -e -f /etc/ssh/sshd_config &"]
        readable, writable = os.pipe()
        self._process = subprocess.Popen(
            [find("bwrap"), *ISOLATION.split(), "--info-fd", str(writable), "--chdir", "/"]
            + [str(word) for mount in mounts for word in mount]
            + [
                "sh",
                "-c",
                "\n".join([*script, "exec sleep 86400"]),
                "sh",
                "/opt/shims/poweroff",
                *shims,
            ],
            env={"PATH": f"/opt/shims:{SYSTEM_PATH}"},
            stdin=subprocess.DEVNULL,
            stdout=(log := (folder / "console.log").open("w")),
            stderr=log,
            pass_fds=[writable],
        )
        os.close(writable)
        with open(readable) as info:  # noqa: PTH123 (a descriptor)
            self._init = json.load(info)["child-pid"]
        self._namespace = Path(f"/proc/{self._init}/ns/pid").readlink()

    def wait_until_listening(self):
        console = self.folder / "console.log"
        wait_for(lambda: "Server listening" in console.read_text() or self._process.poll(), 30)
        assert self._process.poll() is None, f"exit {self._process.poll()}: {console.read_text()}"
        return self

    @property
    def powered_off(self):
        return (self.folder / "run/rig/powered-off").exists()

    @property
    def calls(self):
        path = self.folder / "run/rig/calls"
        return path.read_text().splitlines() if path.exists() else []

    @property
    def strangers(self):
        path = self.folder / "run/rig/strangers"
        return path.read_text() if path.exists() else ""

    @property
    def logins(self):
        return (self.folder / "console.log").read_text().count("Accepted ")

    def processes(self, containing):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                line = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
                if containing in line and (process / "ns/pid").readlink() == self._namespace:
                    found.append(int(process.name))
        return found

    def inside(self, path):
        return Path(f"/proc/{self._init}/root{path}")

    def drop_connections(self):
        for pid in self.processes(f": {LOGIN}"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill(self):
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._init, signal.SIGKILL)  # which ends everything inside
            self._process.wait()

    def _write_shims(self):
        """Returns the real programs, which the shim is mounted over."""
        (folder := self.folder / "opt/shims").mkdir(parents=True, exist_ok=True)
        for name in SHIMMED:
            (folder / name).write_text(SHIM)
            (folder / name).chmod(0o755)
        real = (shutil.which(name, path=SYSTEM_PATH) for name in SHIMMED)
        return sorted({os.path.realpath(path) for path in real if path})

    def _write_python(self):
        """The image's own environment: our dependencies and the network guard, but not our code."""
        prefix, python = self.folder / "opt/pytorch", Path(os.path.realpath(sys.executable))
        packages = prefix / f"lib/python{sysconfig.get_python_version()}/site-packages"
        packages.mkdir(parents=True, exist_ok=True)
        (prefix / "bin").mkdir(exist_ok=True)
        if not (prefix / "bin/python").is_symlink():
            (prefix / "bin/python").symlink_to(python)
        (prefix / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
        (packages / "image.pth").write_text(f"{GUARD}\n{sysconfig.get_path('purelib')}\n")

    def _write_etc(self, host_keys, authorized, env, settings):
        etc = self.folder / "etc"
        (etc / "passwd").write_text(f"{LOGIN}:x:1000:1000::/home/{LOGIN}:/bin/sh\n")
        (etc / "group").write_text(f"{LOGIN}:x:1000:\n")
        (etc / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (etc / "ssh/authorized").write_text("\n".join(authorized) + "\n")
        for number, key in enumerate(host_keys):
            (etc / f"ssh/key{number}").write_text(key)
            (etc / f"ssh/key{number}").chmod(0o600)
        env = env | {
            "PATH": f"/opt/shims:{SYSTEM_PATH}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NETWORK_GUARD_LOG": "/run/rig/strangers",
            "CUDA_VISIBLE_DEVICES": "",
            "GLIBC_TUNABLES": MALLOC_TUNING,
            "OMP_WAIT_POLICY": "passive",  # all the hosts share this machine's cores
        }
        lines = [
            *settings,
            f"ListenAddress {self.address}:{self.port}",
            *(f"HostKey /etc/ssh/key{number}" for number in range(len(host_keys))),
            "AuthorizedKeysFile /etc/ssh/authorized\nStrictModes no\nUsePAM no\nPidFile none",
            "PasswordAuthentication no\nKbdInteractiveAuthentication no",
            "SetEnv " + " ".join(f"{name}={value}" for name, value in env.items()),
        ]
        (etc / "ssh/sshd_config").write_text("\n".join(lines) + "\n")
