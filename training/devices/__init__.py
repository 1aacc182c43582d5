"""The CPU or GPU that a rank trains on."""

import ctypes
import platform

import torch

from imagenet18.errors import UsageError
from training.devices.base import Device
from training.devices.cuda import CudaDevice


def choose_device(wanted: str | None, local_rank: int) -> Device:
    if wanted == "cpu" or (wanted is None and not torch.cuda.is_available()):
        _keep_freed_memory()
        return Device(torch.device("cpu"))
    found = torch.cuda.device_count()
    if local_rank >= found:
        raise UsageError(
            f"local rank {local_rank} needs a GPU, and torch {torch.__version__} can use {found}",
            "start one process a GPU, with a torch that suits the driver; or pass --device cpu",
        )
    return CudaDevice(torch.device("cuda", local_rank))


def _keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, and every step would fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold = -1
        mmap_max = -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
