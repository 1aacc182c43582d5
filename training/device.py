"""The processor that a rank trains on. `cuda` overrides what differs on a GPU."""

import ctypes
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray

from imagenet18.errors import UsageError

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Device:
    is_gpu = False
    backend = "gloo"

    def __init__(self, target: torch.device) -> None:
        self.target = target
        self._mean = 255 * torch.tensor(MEAN, device=target).view(1, 3, 1, 1)
        self._std = 255 * torch.tensor(STD, device=target).view(1, 3, 1, 1)

    @property
    def name(self) -> str:
        return "CPU"

    def check_precision(self, precision: str | None, smallest_size: int) -> None:
        """Raises if the hardware cannot do it."""
        # The last strided convolution then gets one pixel, and leaves its gradient uninitialised.
        if precision == "bf16" and smallest_size <= 16:
            raise UsageError(
                f"on a CPU, torch's bf16 gradients are wrong for images of {smallest_size} px",
                "use more than 16 px, or another --precision",
            )

    def autocast(self, precision: str | None) -> AbstractContextManager[object]:
        dtype = _DTYPES.get(precision or "")
        return torch.autocast(self.target.type, dtype, enabled=dtype is not None)

    def autotune(self, enabled: bool) -> None:
        """Whether to search for the best kernels when a new shape comes. It takes seconds."""

    def memory(self) -> dict[str, float]:
        return {}

    def now(self) -> Any:
        """A mark on the device's clock, for `between` to read once the device has passed it."""
        return time.perf_counter()

    def between(self, earlier: Any, later: Any) -> float:
        return float(later - earlier)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: torch.Tensor) -> Callable[[], list[float]]:
        """Starts a copy to the host, and returns the function that collects it."""
        return tensor.tolist

    def images(self, pixels: NDArray[Any]) -> torch.Tensor:
        """Bytes in NHWC order are already laid out as channels-last."""
        return self.upload(pixels).permute(0, 3, 1, 2).sub(self._mean).div_(self._std)


def choose_device(wanted: str | None, local_rank: int) -> Device:
    if wanted == "cpu" or (wanted is None and not torch.cuda.is_available()):
        _keep_freed_memory()
        return Device(torch.device("cpu"))
    if local_rank >= (found := torch.cuda.device_count()):
        raise UsageError(
            f"local rank {local_rank} needs a GPU, and torch {torch.__version__} can use {found}",
            "start one process a GPU, with a torch that suits the driver; or pass --device cpu",
        )
    from training.cuda import CudaDevice

    return CudaDevice(torch.device("cuda", local_rank))


def _keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, and every step would fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold = -1
        mmap_max = -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
