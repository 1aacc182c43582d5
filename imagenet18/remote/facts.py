"""Prints what a node knows of itself, as JSON. Like `servant`, it is sent as source."""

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
    """Each interface's IPv4 address and mask."""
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
    """None if there is a driver and it is broken, which must not pass for having no GPU."""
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
    facts = {
        "python": list(sys.version_info[:2]),
        "executable": sys.executable,
        "home": str(Path.home()),
        "workdir": str(Path(sys.argv[1]).expanduser().absolute()),
        "kernel": boot.read_text() if boot.exists() else socket.gethostname(),
        "ssh_address": [*os.environ.get("SSH_CONNECTION", "").split()[2:], "127.0.0.1"][0],
        "interfaces": interfaces(),
        "gpus": gpus(),
        "cores": os.cpu_count(),
    }
    print(json.dumps(facts))
