"""Images a second in each phase: the real training loop, beside a plain PyTorch one."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from statistics import median
from typing import Any

import torch
import torchvision
from torch.nn.parallel import DistributedDataParallel

from imagenet18.formats.beat import Stage
from imagenet18.recipe.schedule import Epoch, phase_starts
from training.data.generated import open_synthetic
from training.data.source import Dataset
from training.itinerary import batches_of, plan_legs
from training.trainer import Trainer

_ROUNDS = 5  # after one to warm up; the two loops take turns, so that both meet the same noise


def bench_step(trainer: Trainer, epochs: tuple[Epoch, ...], dataset: Dataset) -> bool:
    """False if it was stopped."""
    world = trainer.world
    settings = trainer.settings
    plain = _PlainLoop(trainer, len(dataset.classes))
    stopwatch = _Stopwatch(trainer)
    for epoch in phase_starts(epochs):
        steps = max(1, (20 if world.device.is_gpu else 4) // epoch.passes)
        # Epochs of just these steps: shuffling a million images for so few would swamp them.
        trainer.train_images = steps * epoch.global_batch
        dataset = open_synthetic(dataset.parts, trainer.train_images)
        leg = replace(plan_legs((epoch,), 0, dataset, settings, world)[0], validation=None)
        rounds = []
        with closing(batches_of([leg] * (1 + _ROUNDS), dataset, settings, world)) as batches:
            for _ in range(1 + _ROUNDS):
                stopwatch.seconds = 0
                began = time.perf_counter()
                if not trainer.train(leg, batches):
                    return False
                ours = time.perf_counter() - began
                rounds.append((ours, plain.seconds(epoch, steps), 1 - stopwatch.seconds / ours))
        ours, theirs, overhead = map(median, zip(*rounds[1:], strict=True))
        trainer.journal.record(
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


class _Stopwatch:
    """Adds up the time in forward, backward and the optimiser."""

    def __init__(self, trainer: Trainer) -> None:
        self.seconds = 0.0
        for name in ("learn", "step"):
            setattr(trainer.learner, name, self._timed(getattr(trainer.learner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - began
            return result

        return timed


class _PlainLoop:
    """The loop of PyTorch's own mixed-precision tutorial, on one batch that is already in place."""

    def __init__(self, trainer: Trainer, classes: int) -> None:
        self._trainer = trainer
        target = trainer.world.device.target
        model = torchvision.models.get_model(trainer.settings.arch, num_classes=classes).to(target)
        self._model = DistributedDataParallel(model) if trainer.world.size > 1 else model
        self._optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        self._scaler = torch.amp.GradScaler(
            target.type, 1024, enabled=trainer.settings.precision == "fp16"
        )

    def seconds(self, epoch: Epoch, steps: int) -> float:
        trainer = self._trainer
        device = self._trainer.world.device
        size = epoch.data.size
        images = torch.randn(epoch.batch, 3, size, size, device=device.target)
        labels = torch.arange(epoch.batch, device=device.target) % 10
        passes = list(
            zip(images.tensor_split(epoch.passes), labels.tensor_split(epoch.passes), strict=True)
        )
        device.autotune(True)
        began = time.perf_counter()
        for _ in range(steps):
            trainer.pulse.next_round(trainer.position.steps, patient=True)
            trainer.pulse.beat(Stage.COMPUTING)
            for number, (inputs, targets) in enumerate(passes, 1):
                alone = number < len(passes) and trainer.world.size > 1
                with self._model.no_sync() if alone else nullcontext():
                    with device.autocast(trainer.settings.precision):
                        loss = torch.nn.functional.cross_entropy(self._model(inputs), targets)
                    self._scaler.scale(loss / len(passes)).backward()  # type: ignore[no-untyped-call]
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            loss.item()
        return time.perf_counter() - began
