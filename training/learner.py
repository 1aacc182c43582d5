"""The model with all that changes it: forward, backward, reduction, loss scale and SGD."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from imagenet18.recipe.settings import Settings
from training.model import parameter_groups, score
from training.world import World

# From the usual 65,536 the first steps overflow, and a whole run has only about 3,200.
_FIRST_LOSS_SCALE = 1024.0


class Learner:
    def __init__(self, model: nn.Module, settings: Settings, world: World) -> None:
        self._settings = settings
        self._world = world
        self._device = world.device
        self.model = model.to(self._device.target)
        self._optimizer = torch.optim.SGD(
            parameter_groups(self.model, settings.no_bn_wd),
            lr=0.0,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,  # which also lets an overflow skip its step without asking the host
        )
        # Fused SGD would leave these uninitialised if the very first step overflowed.
        self._momentum = {name: torch.zeros_like(p) for name, p in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            self._optimizer.state[parameter]["momentum_buffer"] = self._momentum[name]
        self._scaler = torch.amp.GradScaler(
            self._device.target.type,
            init_scale=settings.loss_scale or _FIRST_LOSS_SCALE,
            enabled=settings.precision == "fp16",
        )
        self._statistics = [b for b in self.model.buffers() if b.is_floating_point()]
        self._parallel = self._replicate() if world.size > 1 else None

    def learn(
        self, images: torch.Tensor, labels: torch.Tensor, weight: float, reduce: bool
    ) -> torch.Tensor:
        """Adds one pass's gradients, and returns its score. Only a step's last pass reduces."""
        with self._parallel.no_sync() if self._parallel and not reduce else nullcontext():
            with self._device.autocast(self._settings.precision):
                logits = (self._parallel or self.model)(images)
            loss = cross_entropy(logits.float(), labels)
            self._scaler.scale(loss * weight).backward()  # type: ignore[no-untyped-call]
        return score(logits.detach(), labels, loss.detach())

    def step(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update(self._settings.loss_scale)
        self._optimizer.zero_grad()

    def loss_scale(self) -> torch.Tensor:
        """As a tensor, since asking for the number would make the host wait."""
        return self._scaler.scale(torch.ones(1, device=self._device.target))

    def statistics(self) -> torch.Tensor:
        """This rank's batch-norm means and variances, which no other rank shares."""
        return torch.cat(self._statistics)

    def set_statistics(self, flat: torch.Tensor) -> None:
        parts = flat.split([len(buffer) for buffer in self._statistics])  # type: ignore[no-untyped-call]
        for buffer, part in zip(self._statistics, parts, strict=True):
            buffer.copy_(part)

    def agree_on_statistics(self) -> None:
        """Without this, each rank would validate a slightly different model."""
        self.set_statistics(self._world.sum(self.statistics()) / self._world.size)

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
        # Copied in place: fused SGD is silently wrong if a buffer's strides are not its weight's.
        for name, value in saved.get("momentum", {}).items():
            self._momentum[name].copy_(value)
        if saved.get("scaler") and not self._settings.loss_scale:
            self._scaler.load_state_dict(saved["scaler"])

    def _replicate(self) -> DistributedDataParallel:
        known = inspect.signature(DistributedDataParallel).parameters
        # Batch norm is per rank, as in the original. The option was renamed in torch 2.13.
        option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {option: False, "gradient_as_bucket_view": True}
        parallel = DistributedDataParallel(self.model, **options)
        # DDP regroups its buckets after its first step, which changes the order of sums. Taking
        # that step here, for nothing, makes a resumed run add up exactly as an unbroken one does.
        self.model.eval()
        blank = torch.zeros((1, 32, 32, 3), dtype=torch.uint8)
        parallel(self._device.images(blank)).sum().backward()
        self._optimizer.zero_grad()
        return parallel
