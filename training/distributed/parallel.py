"""DistributedDataParallel around any function that computes a model's gradients."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from training.distributed.gradients import Reducer


class DataParallel:
    """Reduces over the ranks the gradients that reach the model's parameters."""

    def __init__(
        self, model: nn.Module, reducer: Reducer, on_reduced: Callable[[list[Tensor]], None] | None
    ) -> None:
        """`on_reduced` gets a bucket's parameters as soon as their gradients are reduced."""
        self._reducer = reducer
        self._on_reduced = on_reduced
        known = inspect.signature(DistributedDataParallel).parameters
        # Batch norm is per rank, as in the original. The option was renamed in torch 2.13.
        option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {option: False, "gradient_as_bucket_view": True}
        self._ddp = DistributedDataParallel(_Caller(model), **options)
        if on_reduced or not reducer.is_plain_mean:
            self._ddp.register_comm_hook(None, self._hook)

    def forward(self, function: Callable[[], Any], reduce: bool) -> Any:
        """Calls `function`. With `reduce`, the backward pass that follows ends in an all-reduce."""
        with nullcontext() if reduce else self._ddp.no_sync():
            return self._ddp(function)

    def _hook(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        """Reduces one bucket. DDP checks this signature, down to the name `bucket`."""
        parameters = bucket.parameters()
        sizes = [parameter.numel() for parameter in parameters]
        reduced = self._reducer.reduce(bucket.buffer(), bucket.index(), sizes)
        if not (on_reduced := self._on_reduced):
            return reduced

        def finish(done: Future[Tensor]) -> Tensor:
            gradients = done.value()  # first, since it raises if the reduction failed
            on_reduced(parameters)
            return gradients

        finished: Future[Tensor] = reduced.then(finish)
        return finished


class _Caller(nn.Module):
    """Lets DDP's forward be a compiled function or a graph's replay."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
