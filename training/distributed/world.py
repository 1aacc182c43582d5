"""This rank's place among all ranks, their collectives, and the transport that NCCL chose.

In one process the collectives do nothing.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from imagenet18.errors import UsageError
from imagenet18.formats.job import nccl_log_name
from training.devices.base import Device

TIMEOUT = timedelta(minutes=30)
_MOST_TEXT_BYTES = 300
_SYS_CLASS = Path("/sys/class")
_FAST_MBIT = 50_000


@dataclass(frozen=True)
class World:
    device: Device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    distributed: bool = False  # it has a process group

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size

    @property
    def machines(self) -> int:
        return self.size // self.local_size

    @property
    def node(self) -> int:
        return self.rank // self.local_size

    @classmethod
    def unjoined(cls, device: Device) -> "World":
        """Returns the place that the launcher gave this rank, with no process group yet."""
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if size % local_size:
            raise UsageError("the nodes have different numbers of processes", "give each the same")
        return cls(device, int(os.environ.get("RANK", 0)), size, local_size)

    @classmethod
    def join(cls, device: Device, backend: str | None, url: str) -> "World":
        world = cls.unjoined(device)
        if world.size > 1:
            backend = backend or device.backend
            bound = device.target if backend == "nccl" else None
            dist.init_process_group(backend, url, TIMEOUT, world.size, world.rank, device_id=bound)
        return replace(world, distributed=world.size > 1)

    def leave(self) -> None:
        if self.distributed:
            dist.barrier()
            dist.destroy_process_group()

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self.all_reduce(torch.zeros(1)).tolist()

    def all(self, condition: bool) -> bool:
        """Returns whether the condition holds on every rank."""
        return int(self.all_reduce(torch.tensor([int(condition)]))) == self.size

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the total over all ranks, on this rank's device."""
        total = tensor.to(self.device.target, copy=True)
        self.all_reduce_async(total)()
        return total

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Sums in place, in the background, and returns the function that waits for it."""
        if not self.distributed:
            return lambda: None
        wait: Callable[[], object] = dist.all_reduce(tensor, async_op=True).wait
        return wait

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns every rank's tensor, stacked in the order of ranks."""
        if not self.distributed:
            return tensor[None].clone()
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return torch.stack(parts)

    def all_gather_text(self, text: str) -> list[str]:
        """Returns the start of every rank's text. Unlike all_gather_object, it uses no pickle."""
        padded = text.encode()[:_MOST_TEXT_BYTES].ljust(_MOST_TEXT_BYTES)
        rows = self.all_gather(torch.tensor(list(padded), device=self.device.target)).tolist()
        return [bytes(row).decode(errors="replace").rstrip() for row in rows]

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank rank 0's values."""
        for tensor in tensors if self.distributed else []:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            tensor.detach().copy_(dense)

    def broadcast(self, content: bytes) -> bytes:
        """Returns rank 0's bytes on every rank, so that no shared file system is needed."""
        if not self.distributed:
            return content
        length = int(self.all_reduce(torch.tensor([len(content) if self.rank == 0 else 0])))
        buffer = bytearray(content if self.rank == 0 else length)
        if length:
            host = torch.frombuffer(buffer, dtype=torch.uint8)
            sent = host.to(self.device.target)
            dist.broadcast(sent, src=0)
            host.copy_(sent)
        return bytes(buffer)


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
