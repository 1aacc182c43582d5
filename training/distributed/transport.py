"""Finds out which network transport NCCL chose, from its log."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SYS_CLASS = Path("/sys/class")
_FAST_MBIT = 50_000


def log_nccl_to(path: Path) -> None:
    """Sends NCCL's start-up lines to a file, unless the user has asked for them elsewhere."""
    if os.environ.get("NCCL_DEBUG", "VERSION") == "VERSION" and "NCCL_DEBUG_FILE" not in os.environ:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
            file = str(path).replace("%", "%%")  # NCCL expands %h and %p
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=file)


def read_transport(path: Path) -> str | None:
    """Returns NCCL's name for it, such as Socket, IB or Libfabric."""
    log = path.read_text(errors="replace") if path.exists() else ""
    found = re.findall(r"NCCL INFO Using network (.+)", log)
    return found[-1].strip() if found else None


def slow_transport_warning(transport: str | None, sys_class: Path = _SYS_CLASS) -> str | None:
    """Returns a warning if NCCL uses plain sockets on a machine that has a fast network."""
    if transport != "Socket":
        return None
    fast = [f"the RDMA device {device.name}" for device in sorted(sys_class.glob("infiniband/*"))]
    for device in sorted(sys_class.glob("net/*/device")):  # virtual interfaces have none
        with suppress(OSError, ValueError):  # one that is down has no speed
            if (mbit := int(device.with_name("speed").read_text())) >= _FAST_MBIT:
                fast.append(f"a network of {mbit // 1000} Gbit/s")
    if not fast:
        return None
    return (
        f"NCCL is using plain TCP sockets, although this node has {fast[0]}. "
        "Check its InfiniBand or EFA libraries; nccl-0-0.log in the results says what NCCL tried"
    )
