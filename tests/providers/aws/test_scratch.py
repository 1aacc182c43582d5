"""scratch.sh on a machine with an instance store, in a sandbox whose disks and clock are fakes."""

import pytest

from tests.rig.sandbox import LOGIN, SYSTEM_PATH, Sandbox, free_port
from tests.support.cli import ROOT, wait_for

STORE = "/opt/dlami/nvme"


@pytest.fixture
def scratch(tmp_path, sandboxes):
    def run(disks, service_takes=None):
        """Returns the script's output and status, and the commands that it ran.

        `service_takes` is the seconds until the image's own service mounts the store, if any.
        """
        listing = "".join(
            f"/dev/nvme{n + 1}n1 Amazon EC2 NVMe Instance Storage\\n" for n in range(disks)
        )
        is_late = f'[ "$(wc -c </tmp/seconds)" -ge {service_takes} ]'
        fakes = {
            "lsblk": f"printf '/dev/nvme0n1 Amazon Elastic Block Store\\n{listing}'",
            "systemctl": "true" if service_takes else "false",
            "sleep": 'printf "%$1s" >>/tmp/seconds',
            "mount": "touch /tmp/mounted",
            "mountpoint": is_late if service_takes else "[ -e /tmp/mounted ]",
        }
        for folder in ("opt/fakes", "tmp"):
            (tmp_path / folder).mkdir(parents=True)
        (tmp_path / "tmp/seconds").touch()
        for name, body in fakes.items():
            (fake := tmp_path / "opt/fakes" / name).write_text(
                f'#!/bin/sh\necho "{name} $*" >>/run/rig/calls\n{body}\n'
            )
            fake.chmod(0o755)
        command = (
            f"PATH=/opt/fakes:/opt/shims:{SYSTEM_PATH} sh {ROOT}/setup_scripts/scratch.sh "
            f"{LOGIN} /tmp/link >/tmp/part 2>&1; echo $? >>/tmp/part; mv /tmp/part /tmp/output"
        )
        boot = [["sh", "-c", command]]
        node = Sandbox(tmp_path, "127.0.0.1", free_port(), [], [], boot=boot, show=[ROOT])
        try:
            wait_for((tmp_path / "tmp/output").exists)
        finally:
            node.kill()
        return (tmp_path / "tmp/output").read_text().strip(), node.calls

    return run


def test_the_images_own_mount_is_waited_for_and_no_longer(scratch, tmp_path):
    output, calls = scratch(8, service_takes=130)
    assert output == "0"
    assert str((tmp_path / "tmp/link").readlink()) == f"{STORE}/scratch"
    assert calls.count("sleep 1") == 130
    assert calls.count(f"mountpoint -q {STORE}") <= 132
    assert not [call for call in calls if call.startswith(("mkfs", "mdadm", "mount "))]


def test_a_store_that_is_never_mounted_fails_after_five_minutes(scratch, tmp_path):
    output, calls = scratch(1, service_takes=9999)
    assert output == f"the instance store is not mounted at {STORE}\n1"
    assert calls.count("sleep 1") == 300
    assert not (tmp_path / "tmp/link").is_symlink()


@pytest.mark.parametrize(("disks", "device"), [(1, "/dev/nvme1n1"), (2, "/dev/md/imagenet18")])
def test_without_that_service_only_the_stores_disks_are_formatted(scratch, disks, device):
    output, calls = scratch(disks)
    stripe = f"mdadm --create {device} --run --level=0 --raid-devices=2 /dev/nvme1n1 /dev/nvme2n1"
    assert output == "0"
    assert [call for call in calls if call.startswith(("mkfs", "mdadm", "mount "))] == [
        *([stripe] if disks > 1 else []),
        f"mkfs.ext4 -q -E nodiscard {device}",
        f"mount -o noatime {device} {STORE}",
    ]
