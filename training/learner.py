"""The model with all that changes it: forward, backward, reduction, loss scale and SGD."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from imagenet18.recipe.settings import Settings
from training.gradients import Reducer, ring_groups
from training.model import parameter_groups, score
from training.world import World

# From the usual 65,536 the first steps overflow, and a whole run has only about 3,200.
_FIRST_LOSS_SCALE = 1024.0
_MOST_COMPILED_SHAPES = 64


class Learner:
    def __init__(self, model: nn.Module, settings: Settings, world: World) -> None:
        self._settings = settings
        self._world = world
        self._device = device = world.device
        self.model = model.to(device.target)
        self.compression = settings.compression(world.machines) if world.size > 1 else "none"
        self._scaler = torch.amp.GradScaler(
            device.target.type,
            init_scale=settings.loss_scale or _FIRST_LOSS_SCALE,
            enabled="fp16" in (settings.precision, self.compression[:4]),
        )
        self._one = torch.ones(1, device=device.target)
        self._skipped = torch.zeros(1, device=device.target)
        self._optimizer, self._momentum = self._make_optimizer()
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        self._statistics: list[Any] = [b for n in norms for b in (n.running_mean, n.running_var)]
        self._sound_statistics = self.statistics()

        self.reducer: Reducer | None = None
        self._parallel = self._replicate() if world.size > 1 else None
        self._eager: Callable[[torch.Tensor], torch.Tensor] = self._parallel or self.model
        self._compiled: Callable[[torch.Tensor], torch.Tensor] = self._eager
        if settings.compile:
            torch.compiler.config.recompile_limit = _MOST_COMPILED_SHAPES
            self._compiled = torch.compile(self._eager, dynamic=False)

    def on_last_gradient(self, action: Callable[[], None]) -> None:
        """From then until backward returns, a rank only waits for the others."""
        next(self.model.parameters()).register_hook(lambda _: action())  # type: ignore[no-untyped-call]

    def learn(
        self,
        images: torch.Tensor,
        labels: torch.Tensor,
        weight: float,
        reduce: bool,
        rare: bool = False,
    ) -> torch.Tensor:
        """Adds one pass's gradients, and returns its score. Only a step's last pass reduces."""
        self._device.autotune(not rare)  # a rare shape repays neither a search nor a compilation
        forward = self._eager if rare else self._compiled
        with self._parallel.no_sync() if self._parallel and not reduce else nullcontext():
            with self._device.autocast(self._settings.precision):
                logits = forward(images)
            smoothing = self._settings.label_smoothing
            loss = cross_entropy(logits.float(), labels, label_smoothing=smoothing)
            self._scaler.scale(loss * weight).backward()  # type: ignore[no-untyped-call]
        return score(logits.detach(), labels, loss.detach())

    def step(self, lr: float, momentum: float | None = None) -> torch.Tensor:
        """Returns whether an overflow skipped it, and the loss scale, still on the device."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
            group["momentum"] = self._settings.momentum if momentum is None else momentum
        self._scaler.step(self._optimizer)
        if self.reducer:
            self.reducer.commit(self._skipped)
        self._scaler.update(self._settings.loss_scale)
        self._optimizer.zero_grad()
        if self._settings.precision == "fp16":
            # One activation that overflows would spoil these for good, and every validation.
            now = self.statistics()
            self.set_statistics(torch.where(now.isfinite(), now, self._sound_statistics))
        return torch.cat([self._skipped, self._loss_scale()])

    def statistics(self) -> torch.Tensor:
        """This rank's batch-norm means and variances, which no other rank shares."""
        return torch.cat(self._statistics)

    def set_statistics(self, flat: torch.Tensor) -> None:
        self._sound_statistics = flat.to(self._device.target)
        lengths = [len(buffer) for buffer in self._statistics]
        torch._foreach_copy_(self._statistics, torch.split(self._sound_statistics, lengths))

    def is_finite(self) -> bool:
        tensors = [*self.model.parameters(), *self._statistics]
        return bool(torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all())

    def snapshot(self) -> dict[str, Any]:
        """Copies that stay on the device, so training goes on while they are written."""
        return {
            "model": {name: value.clone() for name, value in self.model.state_dict().items()},
            "momentum": {name: value.clone() for name, value in self._momentum.items()},
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self._sound_statistics = self.statistics()
        # Copied in place: fused SGD is silently wrong if a buffer's strides are not its weight's.
        for name, value in saved.get("momentum", {}).items():
            self._momentum[name].copy_(value)
        if saved.get("scaler") and not self._settings.loss_scale:
            self._scaler.load_state_dict(saved["scaler"])

    def _loss_scale(self) -> torch.Tensor:
        return self._scaler.scale(self._one)

    def _make_optimizer(self) -> tuple[torch.optim.SGD, dict[str, torch.Tensor]]:
        def note_overflow(optimizer: torch.optim.Optimizer, *_: object) -> None:
            self._skipped = getattr(optimizer, "found_inf", self._skipped).clamp(max=1).view(1)

        settings = self._settings
        optimizer = torch.optim.SGD(
            parameter_groups(self.model, settings.no_bn_wd),
            lr=0.0,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov,
            # Fused, an overflow skips its step without asking the host. With no loss scale to
            # serve, a CPU is better off without: there the fused kernel takes twice as long.
            fused=self._device.is_gpu or self._scaler.is_enabled(),
        )
        optimizer.register_step_post_hook(note_overflow)
        # Fused SGD would leave these uninitialised if the very first step overflowed.
        momentum = {name: torch.zeros_like(p) for name, p in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            optimizer.state[parameter]["momentum_buffer"] = momentum[name]
        return optimizer, momentum

    def _replicate(self) -> DistributedDataParallel:
        known = inspect.signature(DistributedDataParallel).parameters
        # Batch norm is per rank, as in the original. The option was renamed in torch 2.13.
        option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {option: False, "gradient_as_bucket_view": True}
        parallel = DistributedDataParallel(self.model, **options)
        if self._settings.striped or self.compression != "none":
            groups = ring_groups(self._world) if self._settings.striped else [None]
            self.reducer = Reducer(self._world, self.compression, groups, self._loss_scale)
            parallel.register_comm_hook(None, self.reducer.hook)

        # DDP regroups its buckets after its first step, which changes the order of sums. Taking
        # that step here, for nothing, makes a resumed run add up exactly as an unbroken one does.
        self.model.eval()
        parallel(self._device.images(np.zeros((1, 32, 32, 3), np.uint8))).sum().backward()
        self._optimizer.zero_grad()
        if self.reducer:
            self.reducer.discard()
        return parallel
