"""The user-data, run for real: a node ends itself whatever becomes of the laptop."""

import json
import os
import subprocess
import sys
import time

import pytest
import yaml

from imagenet18.providers.aws import config
from imagenet18.providers.aws.access import make_keys
from imagenet18.providers.aws.requests import user_data
from tests.rig.sandbox import Sandbox, free_port
from tests.support.aws import published
from tests.support.cli import ROOT, wait_for
from tests.support.script import rented
from tests.support.wheels import make_wheel


@pytest.fixture
def boot(tmp_path, sandboxes):
    booted = []

    def boot(deadline):
        keys = make_keys(tmp_path)
        commands = yaml.safe_load(user_data(keys, int(deadline)))["bootcmd"]
        booted.append(
            Sandbox(
                tmp_path / "node", "127.0.0.1", free_port(), [keys.host_private], [], boot=commands
            )
        )
        return booted[-1].wait_until_listening()

    yield boot
    for node in booted:
        node.kill()


def test_no_lease_outlasts_the_deadline_even_across_a_reboot(boot):
    deadline = time.time() + 4
    (first := boot(deadline)).kill()
    lease = first.folder / "var/imagenet18/lease"
    assert int(lease.read_text()) - time.time() < 20 * 60
    lease.write_text("99999999999\n")
    second = boot(deadline)
    wait_for(lambda: second.powered_off, 30)
    assert time.time() > deadline - 1
    assert lease.read_text() == "99999999999\n"


def test_a_node_that_gets_no_job_ends_itself(boot, monkeypatch):
    monkeypatch.setattr(config, "JOBLESS_SECONDS", 2)
    node = boot(time.time() + 9999)
    assert wait_for(lambda: node.powered_off, 30)


@pytest.mark.slow
def test_the_run_is_saved_before_the_deadline(cli, cloud):
    cli(*rented(1, "--max-hours", 1 / 60, "--detach"))
    wait_for(lambda: not cloud.ec2.alive(), pause=0.5)
    status = cli.json("status")
    assert (status["state"], "--max-hours" in status["error"]) == ("stopped", True)
    assert json.loads(published(cloud, "ranks/0.json"))["saved"]
    assert "already spent" in cli.error("resume", "--yes")


def test_cloud_init_accepts_the_user_data(tmp_path):
    """With Debian's cloud-init, which scripts/test unpacks and never installs."""
    root = ROOT / ".venv/cloud-init"
    if not root.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "scripts/test has not fetched cloud-init"
        )
    env = os.environ | {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}

    def accepts(text):
        (tmp_path / "user-data").write_text(text)
        argv = [
            "/usr/bin/python3",
            root / "usr/bin/cloud-init",
            "schema",
            "-c",
            tmp_path / "user-data",
        ]
        return subprocess.run(argv, env=env).returncode == 0

    text = user_data(make_keys(tmp_path), 1798000000)
    assert accepts(text)
    assert not accepts(text.replace("ssh_authorized_keys", "ssh_authorised_keys"))


def test_only_missing_packages_are_installed_and_only_in_the_workdir(tmp_path):
    make_wheel(tmp_path / "wheels", "absent")
    script = ["sh", ROOT / "setup_scripts/packages.sh", sys.executable, tmp_path / "work"]
    for wheels in (tmp_path / "wheels", tmp_path / "no longer needed"):
        subprocess.run([*script, wheels, "yaml=pyyaml", "absent=absent"], cwd=tmp_path, check=True)
    assert [path.name for path in (tmp_path / "packages").glob("*.py")] == ["absent.py"]
    assert not (tmp_path / "packages/yaml").exists()
