"""Finds out which network transport NCCL chose, from its log."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imagenet18.formats.job import nccl_log_name

_SYS_CLASS = Path("/sys/class")
_FAST_MBIT = 50_000


def nccl_log(logdir: str) -> Path:
    """Returns this rank's file."""
    node, local_rank = (int(os.environ.get(name, 0)) for name in ("GROUP_RANK", "LOCAL_RANK"))
    return Path(logdir).expanduser() / nccl_log_name(node, local_rank)


@contextmanager
def logging_nccl_to(path: Path) -> Iterator[None]:
    """Sends NCCL's start-up lines to a file, unless the user has asked for them elsewhere.

    After the block, in which NCCL starts, its warnings are repeated in this rank's own output.
    """
    # The launcher sets the second variable if the first is only its default.
    users_level = "NCCL_DEBUG" in os.environ and os.environ.get("IMAGENET18_NCCL_LOG") != "1"
    if users_level or "NCCL_DEBUG_FILE" in os.environ:
        yield
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        file = str(path).replace("%", "%%")  # NCCL expands %h and %p
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=file)
    try:
        yield
    finally:
        for line in _read(path).splitlines():
            if " NCCL WARN " in line:
                print(line, file=sys.stderr, flush=True)


def read_transport(path: Path) -> str | None:
    """Returns NCCL's name for it, such as Socket, IB or Libfabric."""
    found = re.findall(r"NCCL INFO Using network (.+)", _read(path))
    return found[-1].strip() if found else None


def slow_transport_warning(transport: str | None, sys_class: Path = _SYS_CLASS) -> str | None:
    """Returns a warning if NCCL uses plain sockets on a machine that has a fast network."""
    if transport != "Socket":
        return None
    fast = [f"the RDMA device {device.name}" for device in sorted(sys_class.glob("infiniband/*"))]
    for device in sorted(sys_class.glob("net/*/device")):  # virtual interfaces have none
        with suppress(OSError, ValueError):  # one that is down has no speed
            mbit = int(device.with_name("speed").read_text())
            if mbit >= _FAST_MBIT:
                fast.append(f"a network of {mbit // 1000} Gbit/s")
    if not fast:
        return None
    return (
        f"NCCL is using plain TCP sockets, although this node has {fast[0]}. "
        "Check its InfiniBand or EFA libraries; nccl-0-0.log in the results says what NCCL tried"
    )


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
