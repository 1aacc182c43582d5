"""What follows a step's gradients: the loss scale, clipping, the optimisers and the EMA."""

from typing import Any

import torch
from torch import Tensor, nn

from imagenet18.recipe.settings import TrainConfig
from training.engine.bn_stats import BatchNormStats
from training.engine.ema import Ema
from training.engine.optimizer import CombinedOptimizer
from training.optimizers import Stage

# From the usual 65,536 the first steps overflow, and a whole run has only about 3,200.
_FIRST_LOSS_SCALE = 1024.0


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
        self.scaler = torch.amp.GradScaler(
            gradients.device.type, config.loss_scale or _FIRST_LOSS_SCALE, enabled=scales_loss
        )
        self._overflow = _OverflowCheck(gradients, optimizer.skipped)
        self._one = gradients.new_ones(1)
        self.loss_scale = self.scaler.scale(self._one).clone()
        self.ema = Ema(model, config.ema) if config.ema else None
        self.eval_model = self.ema.model if self.ema else model
        self.bn_stats = BatchNormStats(dict.fromkeys([model, self.eval_model]), gradients.device)

    def stages(self) -> list[Stage]:
        return [Stage(self._unscale_and_clip), *self.optimizer.stages(), Stage(self._finish)]

    def tensors(self) -> list[Tensor]:
        """Lists what the capturable stages change, apart from the scaler's own state."""
        trained = [p.detach() for p in self._model.parameters() if p.requires_grad]
        averages = self.ema.tensors() if self.ema else []
        own = [self.gradients, self.loss_scale, self.optimizer.skipped, self.bn_stats.last_finite]
        return [*trained, *self.optimizer.capturable_state(), *averages, *own]

    def load_scaler(self, saved: dict[str, Any]) -> None:
        self.scaler.load_state_dict(saved)
        self.loss_scale.copy_(self.scaler.scale(self._one))

    def _unscale_and_clip(self) -> None:
        if self.scaler.is_enabled():
            check: Any = self._overflow
            self.scaler.unscale_(check)
            self.scaler.step(check)
            self.scaler.update(self._config.loss_scale)
            self.loss_scale.copy_(self.scaler.scale(self._one))
        if self._config.clip_grad:
            nn.utils.clip_grad_norm_(self.optimizer.parameters, self._config.clip_grad)

    def _finish(self) -> None:
        self.gradients.zero_()
        if self._config.precision == "fp16":
            self.bn_stats.undo_overflow()
        if self.ema:
            self.ema.update(self.optimizer.skipped)


class _OverflowCheck:
    """Poses as an optimiser of one tensor, for GradScaler to unscale and check it in one pass."""

    # Tells GradScaler to set `found_inf`, on the device, and to call `step` regardless.
    _step_supports_amp_scaling = True
    found_inf: Tensor

    def __init__(self, gradients: Tensor, skipped: Tensor) -> None:
        holder = gradients.detach()
        holder.grad = gradients
        self.param_groups = [{"params": [holder]}]
        self._skipped = skipped

    def step(self) -> None:
        self._skipped.copy_(self.found_inf)
