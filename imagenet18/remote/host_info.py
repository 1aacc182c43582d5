"""Prints a host's Python, GPUs and network as JSON. Like `rpc_server`, it is sent as source."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import Dict, Optional

_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


def interfaces() -> Dict[str, str]:
    """Returns each interface's IPv4 address and mask."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            try:
                answers = [fcntl.ioctl(probe, n, request) for n in (_SIOCGIFADDR, _SIOCGIFNETMASK)]
            except OSError:
                continue
            found[name] = "/".join(socket.inet_ntoa(answer[20:24]) for answer in answers)
    return found


def gpus() -> Optional[int]:
    """Counts the GPUs. Returns None if the driver is broken, which differs from having no GPU."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60)
    except FileNotFoundError:
        return 0
    except subprocess.TimeoutExpired:
        return None
    if listing.returncode and b"No devices" not in listing.stdout:
        return None
    count = sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if allowed is None else min(count, len([n for n in allowed.split(",") if n]))


if __name__ == "__main__":
    boot = Path("/proc/sys/kernel/random/boot_id")
    workdir = Path(sys.argv[1]).expanduser().absolute()
    nearest = next(path for path in (workdir, *workdir.parents) if os.access(path, os.F_OK))
    info = {
        "python": list(sys.version_info[:2]),
        "executable": sys.executable,
        "home": str(Path.home()),
        "workdir": str(workdir),
        "writable": nearest.is_dir()
        and os.access(nearest, os.W_OK)
        and os.statvfs(nearest).f_blocks,
        "kernel": boot.read_text() if boot.exists() else socket.gethostname(),
        "ssh_address": [*os.environ.get("SSH_CONNECTION", "").split()[2:], "127.0.0.1"][0],
        "interfaces": interfaces(),
        "gpus": gpus(),
        "cores": len(os.sched_getaffinity(0)),
    }
    print(json.dumps(info))
