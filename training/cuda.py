"""All the code that only a GPU can run. Stock PyTorch calls, and as few as will do."""

from collections.abc import Callable

import torch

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

    def check_precision(self, precision: str | None) -> None:
        if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise UsageError(f"the {self.name} has no bf16", "use --fp16")

    def autotune(self, enabled: bool) -> None:
        torch.backends.cudnn.benchmark = enabled

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        # The host runs ahead of the GPU, so this copy overlaps the step before it.
        with torch.cuda.stream(self._copy_stream):
            uploaded = tensor.to(self.target, non_blocking=True)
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
