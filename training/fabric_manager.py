"""Waits for NVIDIA Fabric Manager, without importing torch.

On a machine with NVSwitch, CUDA fails with error 802 until that service has started, which may be
after SSH has. A process that has had the error keeps it, so each try is a new one.
"""

import os
import socket
import subprocess
import sys

from imagenet18.errors import Error
from imagenet18.polling import poll

_WAIT_SECONDS = 300
_SYSTEM_NOT_READY = b"802"
_PROBE = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def wait_for_fabric_manager() -> None:
    """Returns at once if there is no driver, no GPU is visible, or CUDA has any other error."""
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
