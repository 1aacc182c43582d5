"""A real Slurm cluster, in namespaces of its own: a login node, and the nodes n1, n2 and n3.

The nodes share this machine's files and one set of ports. Their CPU counts are made up, their GPUs
are null devices, and nothing confines a job. There is no accounting database.
"""

import os
import re
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.rig import namespaces
from tests.rig.sandbox import SYSTEM_PATH, find, make_key
from tests.support.cli import GUARD, MALLOC_TUNING, ROOT, wait_for

PROGRAMS = ROOT / ".venv/slurm"
NODES = ("n1", "n2", "n3")
SSH_PORT = 2222
SETTINGS = {
    "ClusterName": "test",
    "SlurmctldHost": "login",
    "SlurmUser": "root",
    "StateSaveLocation": "/run/slurm",
    "SlurmdSpoolDir": "/run/slurm/%n",
    "SlurmdPidFile": "/run/slurm/%n.pid",
    "SlurmdParameters": "config_overrides",  # believe the made-up CPU counts
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_Core",
    "GresTypes": "gpu",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "JobCompType": "jobcomp/filetxt",
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
    "AuthInfo": "cred_expire=5",  # a requeued job waits this long, and Slurm allows no less
    "SlurmdTimeout": 10,
    "ReturnToService": 2,
    "KillWait": 20,
}
LAYOUT = """
NodeName=n[1-3] Port=[17001-17003] CPUs=8 RealMemory=8000 Gres=gpu:a100:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 MaxTime=60 GraceTime=10
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
HOSTS = "127.0.0.1 localhost login\n127.0.0.11 n1\n127.0.0.12 n2\n127.0.0.13 n3\n"
START = f"""
mount -t overlay -o "lowerdir=$PROGRAMS/usr:/usr" overlay /usr
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /etc/profile.d
mount --bind hosts /etc/hosts
mount --bind passwd /etc/passwd
hostname login
ip link set lo up
ip address add 127.0.0.11/8 dev lo  # with only 127.0.0.1, Slurm resolves no name
mkdir /run/munge /run/slurm /run/sshd
mknod /run/gpu0 c 1 3
mknod /run/gpu1 c 1 3
(umask 077; head -c 128 /dev/urandom >/run/munge/key)
munged --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
slurmctld -D &>slurmctld.log &
for node in {" ".join(NODES)}; do
  unshare --uts sh -c "hostname $node; exec slurmd -D -N $node" &>$node.log &
done
until [ "$(sinfo -h -p low -t idle -o '%D %t')" = "{len(NODES)} idle" ]; do
  [ $SECONDS -lt 60 ] || {{ tail slurmctld.log n?.log; exit 1; }}
  sleep 0.1
done
"""


@cache
def why_not():
    """The reason that this machine cannot run the cluster, if it cannot."""
    if reason := namespaces.why_not("sshd", "ssh-keygen"):
        return reason
    return None if PROGRAMS.exists() else "Slurm not found; scripts/test fetches it where it can"


class Slurm:
    def __init__(self, folder, **settings):
        """`settings` add to or replace the lines of slurm.conf."""
        self.folder, self.home = folder, folder / "home"
        for path in (self.home, *(folder / "tmp" / node for node in NODES)):
            path.mkdir(parents=True)
        self._write_configuration(settings)
        self._env = {
            "PATH": SYSTEM_PATH,
            "HOME": str(self.home),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PYTHONPATH": str(GUARD),
            "AWS_EC2_METADATA_DISABLED": "true",
            "OMP_NUM_THREADS": "1",
            "GLIBC_TUNABLES": MALLOC_TUNING,
        }
        self._inside = namespaces.Namespaces(folder, START, self._env | {"PROGRAMS": str(PROGRAMS)})
        self.enter = (*self._inside.enter, "env", f"SLURM_CONF={folder}/slurm.conf")
        self.enter_network = self._inside.enter_network

    def run(self, *argv):
        """What a command prints on the login node, in `home`. It must succeed."""
        return namespaces.output([*self.enter, *argv], cwd=self.home, env=self._env)

    def kill_node(self, name):
        """Kills every process of a node, as if the machine had died."""
        inside = Path(f"/proc/{self._inside.init}/root")
        slurmd = int((inside / f"run/slurm/{name}.pid").read_text())
        # slurmstepd leaves its parent, but not the namespace that holds the node's name.
        node = (inside / f"proc/{slurmd}/ns/uts").readlink()

        def signal_all(number):
            found = []
            for namespace in Path("/proc").glob("[0-9]*/ns/uts"):
                with suppress(OSError):
                    if namespace.readlink() == node:
                        os.kill(int(namespace.parts[2]), number)
                        found.append(namespace)
            return found

        with (inside / f"proc/{slurmd}/ns/uts").open():  # or its number could be used again
            signal_all(signal.SIGSTOP)  # so that none lives to report the death of another
            wait_for(lambda: not signal_all(signal.SIGKILL))

    def login(self, ssh_folder, **env):
        """Starts sshd on the login node, with `env` added to its sessions. Returns its address."""
        ssh_folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "authorized").write_text(make_key(ssh_folder / "id_ed25519") + "\n")
        with (ssh_folder / "known_hosts").open("a") as file:
            file.write(f"[127.0.0.1]:{SSH_PORT} {make_key(self.folder / 'host_key')}\n")
        lines = [
            f"ListenAddress 127.0.0.1:{SSH_PORT}\nHostKey {self.folder}/host_key",
            f"AuthorizedKeysFile {self.folder}/authorized\nStrictModes no\nUsePAM no\nPidFile none",
            "PasswordAuthentication no\nKbdInteractiveAuthentication no",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in (self._env | env).items()),
        ]
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")
        log = self.folder / "sshd.log"
        self.run(find("sshd"), "-f", self.folder / "sshd_config", "-E", log)
        wait_for(lambda: "Server listening" in log.read_text(), 30)
        return f"root@127.0.0.1:{SSH_PORT}"

    def close(self):
        self._inside.close()

    def _write_configuration(self, settings):
        folder = self.folder
        files = {"JobCompLoc": folder / "completed.txt", "TaskProlog": folder / "prolog"}
        lines = [f"{name}={value}" for name, value in (SETTINGS | files | settings).items()]
        (folder / "slurm.conf").write_text("\n".join(lines) + LAYOUT)
        (folder / "gres.conf").write_text("Name=gpu Type=a100 File=/run/gpu[0-1]\n")
        (folder / "prolog").write_text(
            f'#!/bin/sh\necho "export TMPDIR={folder}/tmp/$SLURMD_NODENAME"\n'
        )
        (folder / "prolog").chmod(0o755)
        (folder / "hosts").write_text(HOSTS)
        root = f"root:*:0:0::{self.home}:/bin/bash"
        (folder / "passwd").write_text(
            re.sub("(?m)^root:.*", root, Path("/etc/passwd").read_text())
        )
