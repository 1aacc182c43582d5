"""What follows a step's gradients: the loss scale, clipping, the optimisers and the averages."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from imagenet18.recipe.settings import TrainConfig
from training.engine.optimizer import CombinedOptimizer
from training.optimizers import Stage

# From the usual 65,536 the first steps overflow, and a whole run has only about 3,200.
_FIRST_LOSS_SCALE = 1024.0
_GROWTH: dict[str, Any] = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}
_WARM_UP = 10  # the decay is at most (1 + n) / (10 + n), so random first weights fade quickly


class WeightUpdate:
    """Its stages change tensors only in place, so that a CUDA graph can replay them."""

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        optimizer: CombinedOptimizer,
        gradients: Tensor,
        scales_loss: bool,
    ) -> None:
        """`gradients` is the flat buffer."""
        self._model = model
        self._config = config
        self.optimizer = optimizer
        self.gradients = gradients
        self.scales_loss = scales_loss
        first_scale = (config.loss_scale or _FIRST_LOSS_SCALE) if scales_loss else 1
        self.loss_scale = gradients.new_full((1,), first_scale)
        self._clean_steps = gradients.new_zeros(1, dtype=torch.int32)
        self.ema = Ema(model, config.ema) if config.ema else None
        self.eval_model = self.ema.model if self.ema else model
        self.bn_stats = BatchNormStats(dict.fromkeys([model, self.eval_model]), gradients.device)

    def stages(self) -> list[Stage]:
        return [Stage(self._unscale_and_clip), *self.optimizer.stages(), Stage(self._finish)]

    def tensors(self) -> list[Tensor]:
        """Lists what the capturable stages change."""
        trained = [p.detach() for p in self._model.parameters() if p.requires_grad]
        averages = self.ema.tensors() if self.ema else []
        scaling = [self.loss_scale, self._clean_steps, self.optimizer.skipped]
        own = [self.gradients, self.bn_stats.last_finite, *scaling]
        return [*trained, *self.optimizer.capturable_state(), *averages, *own]

    def scaler_state(self) -> dict[str, Any]:
        """Returns it as torch's GradScaler would."""
        if not self.scales_loss:
            return {}
        clean_steps = int(self._clean_steps)
        return {"scale": self.loss_scale.item(), **_GROWTH, "_growth_tracker": clean_steps}

    def load_scaler_state(self, saved: dict[str, Any]) -> None:
        if saved and self.scales_loss and not self._config.loss_scale:
            self.loss_scale.fill_(saved["scale"])
            self._clean_steps.fill_(saved["_growth_tracker"])

    def _unscale_and_clip(self) -> None:
        # GradScaler's two kernels, without its state on the host, which a graph cannot replay.
        if self.scales_loss:
            skipped = self.optimizer.skipped.zero_()
            inverse = self.loss_scale.double().reciprocal().float()
            torch._amp_foreach_non_finite_check_and_unscale_([self.gradients], skipped, inverse)
        if self.scales_loss and not self._config.loss_scale:
            torch._amp_update_scale_(self.loss_scale, self._clean_steps, skipped, *_GROWTH.values())
        if self._config.clip_grad:
            nn.utils.clip_grad_norm_(self.optimizer.parameters, self._config.clip_grad)

    def _finish(self) -> None:
        self.gradients.zero_()
        if self._config.precision == "fp16":
            self.bn_stats.undo_overflow()
        if self.ema:
            self.ema.update(self.optimizer.skipped)


class Ema:
    """An exponential moving average of a model's weights and buffers."""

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


class BatchNormStats:
    """A rank's running means and variances as one vector, which without batch norm is empty."""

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
