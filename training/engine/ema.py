"""An exponential moving average of a model's weights and buffers."""

import copy

import torch
from torch import Tensor, nn

_WARM_UP = 10  # the decay is at most (1 + n) / (10 + n), so random first weights fade quickly


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self._decay = decay
        self._source = _floats(model)
        self._average = _floats(self.model)
        # On the device, since only the device knows which steps were skipped.
        self.updates = self._average[0].new_zeros(1)

    @torch.no_grad()
    def update(self, skipped: Tensor) -> None:
        decay = ((1 + self.updates) / (_WARM_UP + self.updates)).clamp(max=self._decay)
        change = torch._foreach_sub(self._source, self._average)
        torch._foreach_mul_(change, ((1 - decay) * (1 - skipped))[0])
        torch._foreach_add_(self._average, change)
        self.updates += 1 - skipped


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
