"""DistributedDataParallel around any function that computes a model's gradients."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from training.distributed.gradients import Reducer


class DataParallel:
    """Averages over the ranks the gradients that reach the model's parameters."""

    def __init__(self, model: nn.Module, reducer: Reducer | None) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        # Batch norm is per rank, as in the original. The option was renamed in torch 2.13.
        option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {option: False, "gradient_as_bucket_view": True}
        self._ddp = DistributedDataParallel(_Caller(model), **options)
        if reducer:
            self._ddp.register_comm_hook(None, reducer.hook)

    def forward(self, function: Callable[[], Any], reduce: bool) -> Any:
        """Calls `function`. With `reduce`, the backward pass that follows ends in an all-reduce."""
        with nullcontext() if reduce else self._ddp.no_sync():
            return self._ddp(function)


class _Caller(nn.Module):
    """Lets DDP's forward be a compiled function or a graph's replay."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
