"""This process among all the ranks. Alone, every collective is a no-op."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from imagenet18.errors import UsageError
from training.device import Device

TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    device: Device
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def machines(self) -> int:
        return self.size // self.local_size

    @property
    def node(self) -> int:
        return self.rank // self.local_size

    @classmethod
    def join(cls, device: Device, backend: str | None, url: str) -> "World":
        rank = int(os.environ.get("RANK", 0))
        size = int(os.environ.get("WORLD_SIZE", 1))
        if size > 1:
            backend = backend or device.backend
            bound = device.target if backend == "nccl" else None
            dist.init_process_group(backend, url, TIMEOUT, size, rank, device_id=bound)
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if size % local_size:
            raise UsageError("the nodes have different numbers of processes", "give each the same")
        return cls(device, rank, size, local_size)

    def leave(self) -> None:
        if self.size > 1:
            dist.barrier()
            dist.destroy_process_group()

    def meet(self) -> None:
        """Returns once every rank has called it."""
        self.sum(torch.zeros(1)).tolist()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the total over all ranks, on this rank's device."""
        total = tensor.to(self.device.target, copy=True)
        self.start_sum(total)()
        return total

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Sums in place, in the background, and returns the function that waits for it."""
        if self.size == 1:
            return lambda: None
        wait: Callable[[], object] = dist.all_reduce(tensor, async_op=True).wait
        return wait

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in the order of ranks."""
        if self.size == 1:
            return tensor[None].clone()
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return torch.stack(parts)

    def share(self, content: bytes) -> bytes:
        """Rank 0's bytes, on every rank. There need be no shared file system."""
        if self.size == 1:
            return content
        length = int(self.sum(torch.tensor([len(content) if self.rank == 0 else 0])))
        buffer = bytearray(content if self.rank == 0 else length)
        if length:
            host = torch.frombuffer(buffer, dtype=torch.uint8)
            sent = host.to(self.device.target)
            dist.broadcast(sent, src=0)
            host.copy_(sent)
        return bytes(buffer)
