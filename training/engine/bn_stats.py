"""Batch norm's running means and variances, as one vector. Each rank has its own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class BatchNormStats:
    """For a model without batch norm, the vector is empty."""

    def __init__(self, models: Iterable[nn.Module], device: torch.device) -> None:
        self._buffers: list[Any] = [
            buffer
            for model in models
            for module in model.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
            for buffer in (module.running_mean, module.running_var)
        ]
        self.last_finite = torch.cat([torch.zeros(0, device=device), *self._buffers])

    def get(self) -> Tensor:
        return torch.cat(self._buffers) if self._buffers else self.last_finite

    def set(self, flat: Tensor) -> None:
        if self._buffers:
            self.last_finite.copy_(flat)
            lengths = [len(buffer) for buffer in self._buffers]
            torch._foreach_copy_(self._buffers, torch.split(self.last_finite, lengths))

    def undo_overflow(self) -> None:
        """Restores what is no longer finite, or one fp16 overflow would spoil every validation."""
        now = self.get()
        self.set(torch.where(now.isfinite(), now, self.last_finite))
