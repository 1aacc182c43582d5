"""What a rank asks of its machine, without torch: its cores, and whether CUDA is ready."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from imagenet18.errors import Error
from imagenet18.formats.job import CORES_VARIABLE
from imagenet18.polling import poll

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_WAIT_SECONDS = 300
_SYSTEM_NOT_READY = b"802"
_PROBE = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def usable_cores() -> int:
    """A container's CPU limit, or a job's share of a node, may be less than its affinity."""
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(visible, int(os.environ.get(CORES_VARIABLE) or visible)))


def cores_to_bind(
    buses: list[str], local_rank: int, allowed: set[int], devices: Path = _PCI_DEVICES
) -> set[int]:
    """Returns the allowed cores nearest to a rank's GPU. `buses` has each rank's PCI address.

    Returns all of `allowed` if binding would leave the rank less than an even share of them.
    """
    try:
        masks = [
            int((devices / bus / "local_cpus").read_text().replace(",", ""), 16) for bus in buses
        ]
    except OSError:  # a container may hide them
        return allowed
    mine = masks[local_rank]
    near = {core for core in allowed if mine >> core & 1}
    return near if len(near) // masks.count(mine) >= max(1, len(allowed) // len(buses)) else allowed


def wait_for_fabric_manager() -> None:
    """Waits for NVIDIA Fabric Manager. Returns at once if CUDA is absent or has any other error.

    On a machine with NVSwitch, CUDA fails with error 802 until that service has started, which may
    be after SSH has. A process that has had the error keeps it, so each try is a new one.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    for _ in poll(_WAIT_SECONDS):
        probe = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if probe.stdout.strip() != _SYSTEM_NOT_READY:
            return
    raise Error(
        f"NVIDIA Fabric Manager is not ready on {socket.gethostname()} after "
        f"{_WAIT_SECONDS // 60} minutes: CUDA still gives error 802, system not yet initialized",
        "try again, on another machine if you can; "
        "`journalctl -u nvidia-fabricmanager` on this one says why it did not start",
    )
