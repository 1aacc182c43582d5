"""The training loop: steps, validation and checkpoints, epoch after epoch."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal

import torch

from imagenet18.errors import Error
from imagenet18.formats.beat import Pulse, Stage
from imagenet18.recipe.settings import Settings
from training.checkpoints import LAST
from training.data.loader import Batch
from training.gauges import Gauges
from training.itinerary import Leg
from training.journal import Journal
from training.keeper import Keeper, Position
from training.learner import Learner
from training.meter import Meter
from training.tally import Marks, Step, Tally, Totals
from training.validation import Scores, validate
from training.world import World

Reason = Literal["completed", "target reached", "stopped"]


@dataclass
class Trainer:
    settings: Settings
    world: World
    learner: Learner
    keeper: Keeper
    journal: Journal
    position: Position
    train_images: int
    val_images: int
    target_top5: float | None
    should_stop: Callable[[], bool]
    pulse: Pulse

    def __post_init__(self) -> None:
        self._clock_zero = time.monotonic() - self.position.elapsed
        self._saved_at = time.monotonic()
        self._saved_step = self.position.steps
        self._stall_seconds = 0.0
        self._reducing = False
        self._computed: Any = None
        self.meter = Meter(self.journal, self.settings.print_freq, Gauges(self.world.device).read)
        self._tally = Tally(self.world)
        self.learner.on_last_gradient(self._note_last_gradient)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._clock_zero

    def run(self, legs: list[Leg], batches: Iterator[Batch]) -> Reason:
        """`legs` ends with the schedule's last epoch, even if that has been done already."""
        position = self.position
        stopped = False
        leg = legs[0]
        for next_leg in (each for each in legs if each.epoch.number >= position.epoch):
            if self._on_target():
                break
            leg = next_leg
            if leg.opens_phase:
                self._announce_phase(leg, first=leg is legs[0])
            if stopped := not self._run_epoch(leg, batches):
                self._save(leg, [LAST])
                break
        finished: Reason = "target reached" if self._on_target() else "completed"
        reason: Reason = "stopped" if stopped else finished
        self.pulse.next_round(position.steps, patient=True)
        self.pulse.beat(Stage.WAITING)
        self._save(leg, ["final.pt"])
        self.keeper.finish()
        self.journal.record("end", reason=reason, elapsed=self.elapsed)
        return reason

    def train(self, leg: Leg, batches: Iterator[Batch]) -> bool:
        """False if the ranks agreed to stop."""
        epoch = leg.epoch
        position = self.position
        steps = leg.epoch.steps(self.train_images)
        self.meter.begin_epoch(epoch.number, steps)
        self.learner.model.train()
        stop, mark = False, time.monotonic()
        for taken, start in enumerate(leg.starts):
            self.pulse.next_round(position.steps, patient=leg.opens_phase and taken < 3)
            number = start // epoch.global_batch + 1
            lr = epoch.lr(number, steps)
            momentum = epoch.momentum(number, steps, self.settings.momentum)
            score, images, waited, marks = self._passes(batches)
            scaling = self.learner.step(lr, momentum)
            position.images_done = min(start + epoch.global_batch, self.train_images)
            position.steps += 1
            position.images_seen += images

            began, mark = mark, time.monotonic()
            step = Step(
                number=number,
                overall=position.steps,
                lr=lr,
                momentum=momentum,
                images=images,
                images_seen=position.images_seen,
                seconds=mark - began,
                data_seconds=waited,
                marks=marks,
            )
            due = 0 < self.settings.checkpoint_every <= mark - self._saved_at
            arrived = self._tally.add(step, score, scaling, self.should_stop(), due)
            if stop := self._heed(arrived, leg):
                break
        mark = time.monotonic()
        last_steps = self._tally.drain()
        self.meter.add_seconds(time.monotonic() - mark)  # a GPU had yet to finish them
        stop |= self._heed(last_steps, None)
        self.meter.flush(self.elapsed)
        return not stop

    def validate(self, leg: Leg, batches: Iterator[Batch]) -> Scores | None:
        """None if a stop cut it short."""
        began = time.monotonic()
        learner = self.learner
        world = self.world
        self.pulse.next_round(self.position.steps, patient=leg.opens_phase)
        # Without one set of statistics, each rank would validate a slightly different model.
        own_statistics = learner.statistics()
        learner.set_statistics(world.sum(own_statistics) / world.size)
        mine = self._with_pulse(islice(batches, len(leg.validation or [])))
        scores = validate(
            learner.model, mine, world, self.settings.precision, leg.protocol.flip, self.should_stop
        )
        if scores.interrupted:
            learner.set_statistics(own_statistics)
            return None
        if scores.images != self.val_images and not self.settings.short_epoch:
            raise Error(
                f"the ranks validated {scores.images:,} images, not {self.val_images:,}",
                "give every node the same copy of the data",
            )
        self._record_epoch(
            "epoch",
            leg,
            top1=scores.top1,
            top5=scores.top5,
            loss=scores.loss,
            val_images=scores.images,
            top1_hits=scores.top1_hits,
            top5_hits=scores.top5_hits,
            validation=asdict(leg.protocol),
            validation_seconds=time.monotonic() - began,
        )
        return scores

    def _run_epoch(self, leg: Leg, batches: Iterator[Batch]) -> bool:
        position, names = self.position, [LAST]
        if not self.train(leg, batches):
            return False
        if leg.validation is None:
            self._record_epoch("unvalidated", leg)
        elif not (scores := self.validate(leg, batches)):
            return False
        # Top-5 is the recipe's measure. Top-1 breaks the ties that few classes make.
        elif (scores.top5, scores.top1) > (position.best_top5, position.best_top1):
            position.best_top5 = scores.top5
            position.best_top1 = scores.top1
            names.append("best.pt")
        if leg.closes_phase:
            names.append(f"phase-{leg.epoch.data.start}-{leg.epoch.data.size}px.pt")
        position.epoch = leg.epoch.number + 1
        position.images_done = 0
        self._save(leg, names)
        return True

    def _passes(self, batches: Iterator[Batch]) -> tuple[torch.Tensor, int, float, Marks]:
        """One step's gradients. Returns its score, its images, the wait for them, and its marks."""
        device = self.world.device
        scores = []
        images = 0
        waited = 0.0
        begun, ends_step = device.now(), False
        while not ends_step:
            self.pulse.beat(Stage.LOADING)
            asked = time.monotonic()
            order, pixels, labels = next(batches)
            waited += time.monotonic() - asked
            self.pulse.beat(Stage.COMPUTING)
            self._reducing = ends_step = order.ends_step
            inputs = device.images(pixels), device.upload(labels)
            scores.append(self.learner.learn(*inputs, order.weight, ends_step, order.ragged))
            images += len(labels) * self.world.size
        return torch.stack(scores).sum(dim=0), images, waited, (begun, self._computed, device.now())

    def _note_last_gradient(self) -> None:
        if self._reducing:
            self._computed = self.world.device.now()
            self.pulse.beat(Stage.WAITING)

    def _heed(self, arrived: list[Totals], leg: Leg | None) -> bool:
        """Acts on the ranks' votes, saving if `leg` is given. True if they are to stop."""
        self.meter.add(arrived, self.elapsed)
        if any(totals.stop for totals in arrived):
            return True
        # The votes that were on their way during the last save were answered by it.
        if leg and any(t.save and t.step.overall > self._saved_step for t in arrived):
            self._save(leg, [LAST])
        return False

    def _with_pulse(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self.pulse.beat(Stage.LOADING)
        for batch in batches:
            self.pulse.beat(Stage.COMPUTING)
            yield batch
            self.pulse.beat(Stage.LOADING)
        self.pulse.beat(Stage.WAITING)

    def _on_target(self) -> bool:
        return self.target_top5 is not None and self.position.best_top5 >= self.target_top5

    def _save(self, leg: Leg, names: list[str]) -> None:
        began = time.monotonic()
        self.position.elapsed = self.elapsed
        self.keeper.save(self.position, leg.protocol, names)
        self._saved_at = time.monotonic()
        self._saved_step = self.position.steps
        self._stall_seconds += self._saved_at - began

    def _announce_phase(self, leg: Leg, first: bool) -> None:
        data = leg.epoch.data
        self.journal.record(
            "phase",
            **self._shape(leg),
            global_batch=leg.epoch.global_batch,
            passes=leg.epoch.passes,
            keep_dl=data.keep_dl and not first,
            trndir=data.trndir,
            rect_val=data.rect_val,
            images_seen=self.position.images_seen,
        )

    def _record_epoch(self, kind: str, leg: Leg, **scores: Any) -> None:
        stalled = self._stall_seconds
        self._stall_seconds = 0.0
        self.journal.record(
            kind,
            **self._shape(leg),
            hours=self.elapsed / 3600,
            images_seen=self.position.images_seen,
            checkpoint_seconds=stalled,
            **self.meter.epoch_figures(),
            **scores,
        )

    def _shape(self, leg: Leg) -> dict[str, int]:
        epoch, world = leg.epoch, self.world
        sizes = {"size": epoch.data.size, "batch": epoch.batch}
        return {"epoch": epoch.number, **sizes, "machines": world.machines, "world": world.size}
