"""The device interface, and its implementation on a CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.futures import Future
from torch.overrides import TorchFunctionMode

from imagenet18.errors import UsageError
from imagenet18.recipe.settings import SMALLEST_CPU_BF16_SIZE
from training.machine import usable_cores

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _HalfProducts(TorchFunctionMode):
    """Computes fp16 convolutions and linear layers as a GPU does: summed in fp32, then rounded.

    torch's own fp16 kernels take about 30 times as long on a CPU with no instructions for them.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_product = function is torch.conv2d or function is torch.nn.functional.linear
        if kwargs or not (is_product and torch.is_autocast_enabled("cpu")):
            return function(*args, **kwargs or {})
        rounded = [each.half().float() if isinstance(each, Tensor) else each for each in args]
        with torch.autocast("cpu", enabled=False):
            return function(*rounded).half()


class Device:
    is_gpu = False
    can_capture = False
    has_triton = False
    backend = "gloo"

    def __init__(self, target: torch.device) -> None:
        self.target = target
        # For all of the node's ranks, so it is read before any is bound to a NUMA node.
        self.cores = usable_cores()
        self._background = ThreadPoolExecutor(max_workers=1)
        self.normalise_with(MEAN, STD)

    def normalise_with(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean = 255 * torch.tensor(mean, device=self.target).view(1, 3, 1, 1)
        self._std = 255 * torch.tensor(std, device=self.target).view(1, 3, 1, 1)

    @property
    def name(self) -> str:
        return "CPU"

    @property
    def has_fast_bf16(self) -> bool:
        return torch.cpu._is_avx512_bf16_supported()

    def bind_to_numa_node(self, local_size: int) -> None:
        """Keeps this process and its loader workers on the cores nearest to the device."""

    def check_precision(self, precision: str | None, smallest_size: int) -> None:
        """Raises if the device cannot train in this precision."""
        if precision == "bf16" and smallest_size < SMALLEST_CPU_BF16_SIZE:
            raise UsageError(
                f"on a CPU, torch's bf16 gradients are wrong for images of {smallest_size} px",
                "use more than 16 px, or another --precision",
            )

    @contextmanager
    def autocast(self, precision: str | None) -> Iterator[None]:
        dtype = _DTYPES.get(precision or "")
        with (
            torch.autocast(self.target.type, dtype, enabled=dtype is not None),
            _HalfProducts() if precision == "fp16" and not self.is_gpu else nullcontext(),
        ):
            yield

    def autotune(self, enabled: bool) -> None:
        """Turns on or off the search for the fastest kernels, which takes seconds a shape."""

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def in_background(self, function: Callable[[], Tensor]) -> Future[Tensor]:
        """Runs `function` asynchronously. Such calls run one at a time, in the order made."""
        # Through `then`, which passes an exception on to those who wait.
        started: Future[None] = Future()
        finished: Future[Tensor] = started.then(lambda _: function())
        self._background.submit(started.set_result, None)
        return finished

    def capture(self, function: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        """Records `function` as a graph, and returns its replay. Only if `can_capture`."""
        raise NotImplementedError

    def milestone(self) -> Callable[[], AbstractContextManager[object]]:
        """Marks this point of a capture. Work in the returned context waits only for that point."""
        return nullcontext

    def memory(self) -> dict[str, float]:
        return {}

    def now(self) -> Any:
        """Returns a timestamp on the device, which `between` can read once it has been reached."""
        return time.perf_counter()

    def between(self, earlier: Any, later: Any) -> float:
        return float(later - earlier)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Starts a copy to the host, and returns the function that collects it."""
        return tensor.tolist

    def snapshot(self, state: dict[Any, Any]) -> Callable[[], dict[Any, Any]]:
        """Starts copying nested tensors to the host, and returns the function that collects them.

        The copy has their values as of this call. Any thread may collect it.
        """
        copied = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), state)
        return lambda: copied

    def images(self, pixels: NDArray[Any]) -> Tensor:
        """Uploads and normalises NHWC bytes, which are already in channels-last layout."""
        return self.upload(pixels).permute(0, 3, 1, 2).sub(self._mean).div_(self._std)


def map_tensors(function: Callable[[Tensor], Tensor], nested: dict[Any, Any]) -> dict[Any, Any]:
    """Applies `function` to every tensor in nested dictionaries."""

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return map_tensors(function, value)
        return function(value) if isinstance(value, Tensor) else value

    return {key: visit(value) for key, value in nested.items()}
