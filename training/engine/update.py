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
_GROWTH: dict[str, Any] = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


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
