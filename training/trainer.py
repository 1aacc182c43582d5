"""The training loop: steps, validation and checkpoints, epoch after epoch."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal

import torch

from imagenet18.errors import Error
from imagenet18.recipe.settings import Settings
from training.checkpoints import CheckpointWriter
from training.data.loader import Batch
from training.itinerary import Leg
from training.journal import Journal
from training.learner import Learner
from training.meter import Meter, diverged
from training.tally import Step, Tally
from training.validation import Scores, validate
from training.world import World

Reason = Literal["completed", "target reached", "stopped"]


@dataclass
class Position:
    """How far a run has got."""

    epoch: int = 0
    images_done: int = 0  # of this epoch; when all are done, its validation comes next
    images_seen: int = 0
    elapsed: float = 0.0
    best_top5: float = -1.0
    best_top1: float = -1.0


@dataclass
class Trainer:
    settings: Settings
    world: World
    learner: Learner
    journal: Journal
    writer: CheckpointWriter
    position: Position
    identity: dict[str, Any]  # what every checkpoint says about the run
    train_images: int
    val_images: int
    target_top5: float | None
    should_stop: Callable[[], bool]

    def __post_init__(self) -> None:
        self._clock_zero = time.monotonic() - self.position.elapsed
        self._meter = Meter(self.journal, self.settings.print_freq)
        self._meter.images_seen = self.position.images_seen
        self._tally = Tally(self.world)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._clock_zero

    def run(self, legs: list[Leg], batches: Iterator[Batch]) -> Reason:
        reason: Reason = "completed"
        for leg, following in zip(legs, [*legs[1:], None], strict=True):
            if leg is legs[0] or leg.epoch.number == leg.epoch.data.start:
                self._announce_phase(leg, first=leg is legs[0])
            scores = self._train(leg, batches) and self.validate(leg, batches)
            if not scores:
                reason = "stopped"
                self._save_in_mid_epoch(leg)
                break
            ends_phase = not following or following.epoch.data != leg.epoch.data
            self._save_epoch(leg, scores, ends_phase)
            if self.target_top5 is not None and scores.top5 >= self.target_top5:
                reason = "target reached"
                break
        self._save(leg, ["final.pt"], weights_only=True)
        self.writer.wait()
        self.journal.record("end", reason=reason, elapsed=self.elapsed)
        return reason

    def validate(self, leg: Leg, batches: Iterator[Batch]) -> Scores | None:
        """None if a stop cut it short."""
        began, own_statistics = time.monotonic(), self.learner.statistics()
        self.learner.agree_on_statistics()
        mine = islice(batches, len(leg.validation))
        precision = self.settings.precision
        scores = validate(self.learner.model, mine, self.world, precision, self.should_stop)
        if scores.interrupted:
            self.learner.set_statistics(own_statistics)
            return None
        if scores.images != self.val_images and not self.settings.short_epoch:
            raise Error(
                f"the ranks validated {scores.images:,} images, not {self.val_images:,}",
                "give every node the same copy of the data",
            )
        self.journal.record(
            "epoch",
            epoch=leg.epoch.number,
            hours=self.elapsed / 3600,
            top1=scores.top1,
            top5=scores.top5,
            loss=scores.loss,
            val_images=scores.images,
            top1_hits=scores.top1_hits,
            top5_hits=scores.top5_hits,
            validation=asdict(leg.protocol),
            validation_seconds=time.monotonic() - began,
            **self._meter.epoch_figures(),
        )
        return scores

    def _train(self, leg: Leg, batches: Iterator[Batch]) -> bool:
        """False if the ranks agreed to stop."""
        epoch, steps = leg.epoch, leg.epoch.steps(self.train_images)
        self._meter.begin_epoch(epoch.number, steps)
        self.learner.model.train()
        stop, mark = False, time.monotonic()
        for start in leg.starts:
            number = start // epoch.global_batch + 1
            score, images, waited = self._passes(batches)
            self.learner.step(lr := epoch.lr(number, steps))
            self.position.images_done = min(start + epoch.global_batch, self.train_images)

            began, mark = mark, time.monotonic()
            step = Step(number, lr, images * self.world.size, mark - began, waited)
            arrived = self._tally.add(step, score, self.learner.loss_scale(), self.should_stop())
            self._meter.add(arrived, self.elapsed)
            if stop := any(totals.stop for totals in arrived):
                break
        arrived = self._tally.drain()
        self._meter.add(arrived, self.elapsed)
        self._meter.flush(self.elapsed)
        return not (stop or any(totals.stop for totals in arrived))

    def _passes(self, batches: Iterator[Batch]) -> tuple[torch.Tensor, int, float]:
        """One step's gradients. Returns its score, its images, and the wait for them."""
        device, scores, images, waited = self.world.device, [], 0, 0.0
        while True:
            asked = time.monotonic()
            order, pixels, labels = next(batches)
            waited += time.monotonic() - asked
            device.autotune(not order.ragged)  # a shape seen once an epoch never repays the search
            inputs = device.images(pixels), device.upload(labels)
            scores.append(self.learner.learn(*inputs, order.weight, reduce=order.ends_step))
            images += len(labels)
            if order.ends_step:
                return torch.stack(scores).sum(dim=0), images, waited

    def _announce_phase(self, leg: Leg, first: bool) -> None:
        epoch = leg.epoch
        self.journal.record(
            "phase",
            epoch=epoch.number,
            size=epoch.data.size,
            batch=epoch.batch,
            global_batch=epoch.global_batch,
            passes=epoch.passes,
            keep_dl=epoch.data.keep_dl and not first,
            trndir=epoch.data.trndir,
            rect_val=epoch.data.rect_val,
        )

    def _save_epoch(self, leg: Leg, scores: Scores, ends_phase: bool) -> None:
        position, names = self.position, ["last.pt"]
        position.epoch, position.images_done = leg.epoch.number + 1, 0
        # Top-5 is the recipe's measure. Top-1 breaks the ties that few classes make.
        if (scores.top5, scores.top1) > (position.best_top5, position.best_top1):
            position.best_top5, position.best_top1 = scores.top5, scores.top1
            names.append("best.pt")
        if ends_phase:
            names.append(f"phase-{leg.epoch.data.start}-{leg.epoch.data.size}px.pt")
        self._save(leg, names)

    def _save_in_mid_epoch(self, leg: Leg) -> None:
        of_each_rank = self.world.gather(self.learner.statistics())
        self.learner.set_statistics(of_each_rank.mean(dim=0))
        self._save(leg, ["last.pt"], statistics=of_each_rank)

    def _save(self, leg: Leg, names: list[str], weights_only: bool = False, **extra: Any) -> None:
        if not self.learner.is_finite():
            raise diverged("the weights or the batch-norm statistics are not finite")
        if self.world.rank != 0:
            return
        self.position.elapsed, self.position.images_seen = self.elapsed, self._meter.images_seen
        snapshot = self.learner.snapshot()
        state = {"model": snapshot["model"]} if weights_only else snapshot
        about = {"position": asdict(self.position), "validation": asdict(leg.protocol)}
        self.writer.save(self.identity | about | state | extra, names)
