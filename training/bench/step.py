"""Measures images a second in each phase: the real training loop, beside a plain PyTorch one."""

import time
from contextlib import closing, nullcontext
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from imagenet18.formats.heartbeat import Stage
from imagenet18.recipe.schedule import Epoch, phase_starts
from training.data.generated import open_synthetic
from training.data.sampler import load_batches, plan_epochs
from training.data.source import Dataset
from training.models import build_model
from training.trainer import Trainer

_ROUNDS = 5  # after one to warm up; the two loops take turns, so that both meet the same noise


def bench_step(trainer: Trainer, epochs: tuple[Epoch, ...], dataset: Dataset) -> bool:
    """Returns False if it was stopped."""
    world = trainer.world
    config = trainer.config
    classes = len(dataset.classes)
    plain = _PlainLoop(trainer, classes)
    passes = (20 if world.device.is_gpu else 4) // (2 if config.short_epoch else 1)
    for epoch in phase_starts(epochs):
        steps = max(1, passes // epoch.passes)
        # Epochs of just these steps: shuffling a million images for so few would swamp them.
        trainer.train_images = steps * epoch.global_batch
        dataset = open_synthetic(dataset.parts, trainer.train_images, classes)
        plan = replace(plan_epochs((epoch,), 0, dataset, config, world)[0], validation=None)
        trainer.capture_graph(plan)
        rounds = []
        with closing(load_batches([plan] * (1 + _ROUNDS), dataset, config, world)) as batches:
            for _ in range(1 + _ROUNDS):
                trainer.engine_seconds = 0
                began = time.perf_counter()
                if not trainer.train(plan, batches):
                    return False
                ours = time.perf_counter() - began
                rounds.append(
                    (ours, plain.seconds(epoch, steps), 1 - trainer.engine_seconds / ours)
                )
        ours, theirs, overhead = map(median, zip(*rounds[1:], strict=True))
        trainer.events.record(
            "speed",
            size=epoch.data.size,
            batch=epoch.batch,
            machines=world.machines,
            world=world.size,
            images_per_second=steps * epoch.global_batch / ours,
            plain_images_per_second=steps * epoch.global_batch / theirs,
            # A GPU works while the host does other things, so there this cannot be told apart.
            overhead=None if world.device.is_gpu else overhead,
        )
    return True


class _PlainLoop:
    """A plain mixed-precision SGD loop, channels-last, on one batch kept on the device."""

    def __init__(self, trainer: Trainer, classes: int) -> None:
        self._trainer = trainer
        target = trainer.world.device.target
        model = build_model(trainer.config.arch, classes).to(target)
        self._classes = classes
        self._model: Any = DistributedDataParallel(model) if trainer.world.size > 1 else model
        self._optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        self._scaler = torch.amp.GradScaler(
            target.type, 1024, enabled=trainer.config.precision == "fp16"
        )

    def seconds(self, epoch: Epoch, steps: int) -> float:
        trainer = self._trainer
        device = self._trainer.world.device
        size = epoch.data.size
        images = torch.randn(epoch.batch, size, size, 3, device=device.target).permute(0, 3, 1, 2)
        labels = torch.arange(epoch.batch, device=device.target) % self._classes
        passes = list(
            zip(images.tensor_split(epoch.passes), labels.tensor_split(epoch.passes), strict=True)
        )
        device.autotune(True)
        began = time.perf_counter()
        for _ in range(steps):
            trainer.heartbeat.next_round(trainer.state.steps, warming_up=True)
            trainer.heartbeat.beat(Stage.COMPUTING)
            for number, (inputs, targets) in enumerate(passes, 1):
                alone = number < len(passes) and trainer.world.size > 1
                with self._model.no_sync() if alone else nullcontext():
                    with device.autocast(trainer.config.precision):
                        loss = torch.nn.functional.cross_entropy(self._model(inputs), targets)
                    self._scaler.scale(loss / len(passes)).backward()  # type: ignore[no-untyped-call]
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            loss.item()
        return time.perf_counter() - began
