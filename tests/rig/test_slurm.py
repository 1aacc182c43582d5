"""The Slurm rig behaves as the tests that use it assume."""

import signal
import subprocess
import sys

import pytest

LOCK = "import fcntl, sys; fcntl.flock(open(sys.argv[1], 'w'), fcntl.LOCK_EX)"


def test_each_node_has_its_own_name_and_temporary_folder(slurm):
    report = "echo $(hostname) $TMPDIR $CUDA_VISIBLE_DEVICES"
    lines = slurm.run("srun", "--nodes=3", "--gres=gpu:2", "bash", "-lc", report).splitlines()
    assert sorted(lines) == [f"n{i} {slurm.folder}/tmp/n{i} 0,1" for i in (1, 2, 3)]


def test_signals_and_statuses_pass_to_and_from_the_login_node(slurm, cli):
    cli.program = (*slurm.enter, "bash", "-c")
    for number, status in ((signal.SIGINT, 7), (signal.SIGTERM, -signal.SIGTERM)):
        with cli.spawn("trap 'exit 7' INT; pwd; while sleep 0.1; do :; done") as command:
            assert command.stdout.readline() == f"{cli.folder}\n"
            command.send_signal(number)
            assert command.wait() == status


@pytest.mark.parametrize("slurm", [{"JobRequeue": 0}], indirect=True)
def test_a_laptop_reaches_the_cluster_by_ssh(slurm, tmp_path):
    login = slurm.login(tmp_path)
    ssh = ["ssh", "-F", "none", "-i", "id_ed25519", "-o", "UserKnownHostsFile=known_hosts"]
    command = [*slurm.enter_network, *ssh, f"ssh://{login}", "echo ~; scontrol show config"]
    words = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert words[0] == str(slurm.home)
    assert words[words.index("JobRequeue") + 2] == "0"


def test_locks_fail_only_under_the_folder_named(cli):
    cli.env["NO_LOCKS_UNDER"] = str(cli.folder / "shared")
    (cli.folder / "shared").mkdir()

    def lock(path):
        command = [sys.executable, "-c", LOCK, cli.folder / path]
        return subprocess.run(command, env=cli.env, capture_output=True, text=True).stderr

    assert "Function not implemented" in lock("shared/lock")
    assert not lock("shared-not")
