"""An exponential moving average of a model's weights and buffers."""

import copy

import torch
from torch import Tensor, nn

_WARM_UP = 10  # the decay is at most (1 + n) / (10 + n), so random first weights fade quickly


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self._decay = decay
        self._source: list[Tensor] = []
        self._average: list[Tensor] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        for source, average in zip(_floats(model), _floats(self.model), strict=True):
            if source.isfinite().all():
                self._source.append(source)
                self._average.append(average)
            else:  # averaging would turn the -inf of an attention mask into NaN
                self._copied.append((source, average))
        # On the device, since only the device knows which steps were skipped.
        self.updates = self._average[0].new_zeros(1)

    def tensors(self) -> list[Tensor]:
        return [*self._average, self.updates]

    @torch.no_grad()
    def update(self, skipped: Tensor) -> None:
        decay = ((1 + self.updates) / (_WARM_UP + self.updates)).clamp(max=self._decay)
        change = torch._foreach_sub(self._source, self._average)
        torch._foreach_mul_(change, ((1 - decay) * (1 - skipped))[0])
        torch._foreach_add_(self._average, change)
        for source, average in self._copied:
            average.copy_(source)
        self.updates += 1 - skipped


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
