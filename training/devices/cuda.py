"""The device interface on a GPU. It makes only stock PyTorch calls."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.futures import Future

from imagenet18.errors import UsageError
from training.devices.base import Device, map_tensors
from training.machine import cores_to_bind

_CAPTURE_MODE = "thread_local"  # NCCL's watchdog and the checkpoint writer still use events
_ALIGNMENT = 64  # bytes; a view needs at least its element's size


class CudaDevice(Device):
    is_gpu = True
    can_capture = True
    backend = "nccl"

    def __init__(self, target: torch.device) -> None:
        torch.cuda.set_device(target)
        super().__init__(target)
        self._copy_stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]
        self._background_stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]
        self._milestone_stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]
        self._capture_stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]
        # Triton no longer supports the V100 or the T4.
        self.has_triton = bool(find_spec("triton")) and torch.cuda.get_device_capability() >= (8, 0)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.target)

    @property
    def has_fast_bf16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def bind_to_numa_node(self, local_size: int) -> None:
        gpus: Iterable[Any] = map(torch.cuda.get_device_properties, range(local_size))
        buses = [f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus]
        os.sched_setaffinity(0, cores_to_bind(buses, self.target.index, os.sched_getaffinity(0)))

    def check_precision(self, precision: str | None, smallest_size: int) -> None:
        if precision == "bf16" and not self.has_fast_bf16:
            raise UsageError(f"the {self.name} has no bf16", "use --fp16")

    def autotune(self, enabled: bool) -> None:
        torch.backends.cudnn.benchmark = enabled

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def in_background(self, function: Callable[[], Tensor]) -> Future[Tensor]:
        finished: Future[Tensor] = Future(devices=[self.target])
        self._background_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._background_stream):
            finished.set_result(function())  # records the event that a waiter's stream waits for
        return finished

    def capture(self, function: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        stream = self._capture_stream
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # blocks cached for one stream are of no use to another
        # A failed capture does not restore the current stream, so this outer block does.
        with torch.cuda.stream(stream):
            function()  # cuDNN and cuBLAS set up each stream lazily
            with _refusing_host_syncs():  # here a sync fails cleanly, and in a capture it does not
                function()
            try:
                with torch.cuda.graph(graph, pool, stream, capture_error_mode=_CAPTURE_MODE):
                    outputs = function()
            except RuntimeError:
                self._end_failed_capture(pool)
                raise
        torch.cuda.synchronize()

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def milestone(self) -> Callable[[], AbstractContextManager[object]]:
        reached = torch.cuda.Event(external=True)  # type: ignore[no-untyped-call]
        reached.record()

        def after() -> AbstractContextManager[object]:
            self._milestone_stream.wait_event(reached)
            return torch.cuda.stream(self._milestone_stream)

        return after

    def _end_failed_capture(self, pool: Any) -> None:
        """Takes the allocator and the generator out of capture mode (pytorch/pytorch#180395)."""
        with suppress(RuntimeError):  # newer versions of torch have done this already
            torch._C._cuda_endAllocateToPool(self.target.index, pool)
        # Only the end of a successful capture resets the generator.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=_CAPTURE_MODE):
            self._mean.add_(0)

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

    def upload(self, array: NDArray[Any]) -> Tensor:
        pinned = torch.from_numpy(array).pin_memory()
        # The host runs ahead of the GPU, so this copy overlaps the step before it.
        with torch.cuda.stream(self._copy_stream):
            uploaded = pinned.to(self.target, non_blocking=True)
        compute_stream = torch.cuda.current_stream()
        compute_stream.wait_stream(self._copy_stream)
        uploaded.record_stream(compute_stream)
        return uploaded

    def download(self, tensor: Tensor) -> Callable[[], list[float]]:
        host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def collect() -> list[float]:
            copied.synchronize()
            return host.tolist()

        return collect

    def snapshot(self, state: dict[Any, Any]) -> Callable[[], dict[Any, Any]]:
        sizes: list[int] = []

        def measure(tensor: Tensor) -> Tensor:
            sizes.append(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
            return tensor

        def copy(tensor: Tensor) -> Tensor:
            host = next(slots)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            return host.copy_(tensor, non_blocking=True)

        map_tensors(measure, state)
        # torch keeps this buffer for the next snapshot. The copies queue ahead of the next step.
        slots = iter(
            torch.split(torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True), sizes)
        )
        pinned = map_tensors(copy, state)
        copied = torch.cuda.current_stream().record_event()

        def collect() -> dict[Any, Any]:
            copied.synchronize()
            return map_tensors(Tensor.clone, pinned)  # torch.save would write the whole buffer

        return collect


@contextmanager
def _refusing_host_syncs() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that the feature is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def try_every_gpu(count: int) -> None:
    """Runs a kernel on each GPU. A torch that does not suit the driver fails only then."""
    for index in range(count):
        try:
            ones = torch.ones(1, 8, 8, 8, dtype=torch.float16, device=f"cuda:{index}")
            torch.nn.functional.conv2d(ones, ones).item()
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"torch {torch.__version__} cannot use GPU {index}: {str(error).splitlines()[0]}",
                "use an image or a --python whose torch suits this GPU and its driver",
            ) from error
