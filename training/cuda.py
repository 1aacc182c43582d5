"""All the code that only a GPU can run. Stock PyTorch calls, and as few as will do."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from imagenet18.errors import UsageError
from training.device import Device


class CudaDevice(Device):
    is_gpu = True
    backend = "nccl"

    def __init__(self, target: torch.device) -> None:
        torch.cuda.set_device(target)
        super().__init__(target)
        self._copy_stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.target)

    def check_precision(self, precision: str | None, smallest_size: int) -> None:
        if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise UsageError(f"the {self.name} has no bf16", "use --fp16")

    def autotune(self, enabled: bool) -> None:
        torch.backends.cudnn.benchmark = enabled

    def memory(self) -> dict[str, float]:
        return {
            "allocated_gb": torch.cuda.memory_allocated() / 1e9,
            "max_allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
            "cached_gb": torch.cuda.memory_reserved() / 1e9,
            "max_cached_gb": torch.cuda.max_memory_reserved() / 1e9,
        }

    def now(self) -> Any:
        mark = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        mark.record()
        return mark

    def between(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later)) / 1000

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        pinned = torch.from_numpy(array).pin_memory()
        # The host runs ahead of the GPU, so this copy overlaps the step before it.
        with torch.cuda.stream(self._copy_stream):
            uploaded = pinned.to(self.target, non_blocking=True)
        compute_stream = torch.cuda.current_stream()
        compute_stream.wait_stream(self._copy_stream)
        uploaded.record_stream(compute_stream)
        return uploaded

    def download(self, tensor: torch.Tensor) -> Callable[[], list[float]]:
        host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def collect() -> list[float]:
            copied.synchronize()
            return host.tolist()

        return collect


def try_every_gpu(count: int) -> None:
    """A torch that does not suit the GPU or driver imports well, and fails at its first kernel."""
    for index in range(count):
        try:
            ones = torch.ones(1, 8, 8, 8, dtype=torch.float16, device=f"cuda:{index}")
            torch.nn.functional.conv2d(ones, ones).item()
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"torch {torch.__version__} cannot use GPU {index}: {str(error).splitlines()[0]}",
                "use an image or a --python whose torch suits this GPU and its driver",
            ) from error
