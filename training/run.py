"""A run from start to end: epochs, validation, the best model, the target, and extensions."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch

from imagenet18 import __version__
from imagenet18.errors import Error
from imagenet18.formats.job import BEFORE_DECAY
from imagenet18.formats.states import Stage
from imagenet18.paths import located
from imagenet18.recipe.epochs import few_steps_warning
from imagenet18.recipe.schedule import Epoch
from imagenet18.recipe.settings import override_notes
from training.args import TrainArgs, make_args
from training.checkpoint.files import LAST
from training.data.loader import Batch
from training.data.sampler import EpochPlan, keep_decoded, load_batches, plan_epochs
from training.data.source import Dataset
from training.distributed.world import nccl_log, read_transport, slow_transport_warning
from training.engine.compiling import precompiling
from training.sharpness import Sample, load_sample, measure_sharpness
from training.trainer import Trainer
from training.validation import validate

Reason = Literal["completed", "target reached", "stopped"]


class StoppedError(Exception):
    """The ranks have agreed to stop."""


class Run:
    def __init__(self, trainer: Trainer, args: TrainArgs, dataset: Dataset) -> None:
        self._trainer = trainer
        self._args = args  # an extension replaces them
        self._dataset = dataset
        self._config = trainer.config
        self._world = trainer.world
        self._state = trainer.state
        self._events = trainer.events
        self._heartbeat = trainer.heartbeat
        self._target = self._config.target(args.schedule.target_top5, dataset.is_full_imagenet)
        between_gpus = self._world.device.is_gpu and self._world.machines > 1
        self._transport = read_transport(nccl_log(self._config.logdir)) if between_gpus else None

    def announce(self) -> None:
        """Records the start, with all that the user should know of it."""
        trainer, args = self._trainer, self._args
        self._record_start()
        notes = [*override_notes(args.schedule.trainer, args.flags), *trainer.engine.notes]
        if self._transport:
            notes.append(f"NCCL's transport between machines is {self._transport}")
        if self._config.cuda_graphs and not self._world.device.can_capture:
            notes.append("CUDA graphs need a GPU, so steps run eagerly")
        for message in notes:
            self._events.record("note", message=message)
        warnings = [
            *args.schedule.warnings,
            *self._dataset.warnings,
            *trainer.checkpointer.warnings,
            few_steps_warning(trainer.train_images, args.epochs),
            slow_transport_warning(self._transport),
        ]
        for message in filter(None, warnings):
            self._events.record("warning", message=message)

    def train(self) -> Reason:
        """Runs the schedule, and after a missed target, a longer one."""
        reason = self._run_schedule()
        while reason == "completed" and self._may_extend():
            self._extend()
            reason = self._run_schedule()
        self._begin_waiting()
        self._trainer.save(self._plan, ["final.pt"])
        self._trainer.checkpointer.finish()
        if reason == "completed" and self._target and self._best()[0] < self._target:
            self._events.record("warning", message=self._shortfall())
        self._events.record("end", reason=reason, elapsed=self._trainer.elapsed)
        return reason

    def evaluate(self) -> Reason:
        """Validates as in the epoch that the weights come from, or for bare weights, the last."""
        config, world, dataset = self._config, self._world, self._dataset
        number = min(self._state.epoch, len(self._args.epochs))
        epoch = self._args.epochs[number if self._state.images_done else number - 1]
        plan = replace(plan_epochs((epoch,), 0, dataset, config, world)[0], starts=range(0))
        with closing(load_batches([plan], dataset, config, world)) as batches:
            if not self.validate(plan, batches):
                return "stopped"
        if not config.sharpness:
            return "completed"
        sample = load_sample(
            dataset, ("validation", epoch.data.valdir), plan.eval_config, config, world
        )
        return "completed" if self._measure_sharpness(sample) else "stopped"

    def validate(self, plan: EpochPlan, batches: Iterator[Batch]) -> bool:
        """Validates, logs the scores and keeps the best. Returns False if a stop cut it short."""
        began = time.monotonic()
        engine, world, state = self._trainer.engine, self._world, self._state
        self._heartbeat.next_round(state.steps, warming_up=plan.opens_phase)
        # Without one set of statistics, each rank would validate a slightly different model.
        own_stats = engine.bn_stats.get()
        if len(own_stats):
            engine.bn_stats.set(world.all_reduce(own_stats) / world.size)
        # Rectangles come in many shapes, each too rare to repay the search. A square may be a later
        # training shape, and cuDNN keeps the first kernel that it chose for a shape.
        world.device.autotune(not plan.eval_config.rect)
        mine = self._with_heartbeat(islice(batches, len(plan.validation or [])))
        scores = validate(
            engine.eval_model,
            mine,
            world,
            self._config.precision,
            plan.eval_config.flip,
            self._trainer.should_stop,
        )
        if scores.interrupted:
            engine.bn_stats.set(own_stats)
            return False
        expected = self._dataset.count("validation")
        if scores.images != expected and not self._config.short_epoch:
            raise Error(
                f"the ranks validated {scores.images:,} images, not {expected:,}",
                "give every node the same copy of the data",
            )
        if self._ranking(scores.top1, scores.top5) > self._best():
            state.best_top1, state.best_top5 = scores.top1, scores.top5
            self._events.record(
                "classes",
                epoch=plan.epoch.number,
                images_seen=state.images_seen,
                **scores.by_class(self._dataset.classes),
            )
        self._record_epoch(
            "epoch",
            plan,
            top1=scores.top1,
            top5=scores.top5,
            loss=scores.loss,
            best_top1=state.best_top1,
            best_top5=state.best_top5,
            **self._target_fields(self._target),
            val_images=scores.images,
            full_imagenet=self._dataset.is_full_imagenet,
            top1_hits=scores.top1_hits,
            top5_hits=scores.top5_hits,
            validation=asdict(plan.eval_config),
            validation_seconds=time.monotonic() - began,
        )
        return True

    def _run_schedule(self) -> Reason:
        config, world, dataset = self._config, self._world, self._dataset
        epochs = self._epochs()
        # At least the last epoch, even if it is done, since a checkpoint says how it validates.
        remaining = epochs[self._state.epoch :] or epochs[-1:]
        for message in keep_decoded(dataset, remaining, config.cache, world):
            self._events.record("note", message=message)
        plans = plan_epochs(remaining, self._state.images_done, dataset, config, world)
        self._trainer.logger.schedule_fields = {
            "epochs": len(epochs),
            "extensions": self._state.extensions,
        }
        with (
            closing(load_batches(plans, dataset, config, world)) as batches,
            precompiling(remaining, len(dataset.classes), config, world),
        ):
            return self._run_epochs(plans, batches)

    def _run_epochs(self, plans: list[EpochPlan], batches: Iterator[Batch]) -> Reason:
        self._plan = plans[0]  # the latest epoch to have begun
        for plan in plans:
            if self._is_on_target() or plan.epoch.number < self._state.epoch:
                break
            self._plan = plan
            if plan.opens_phase:
                self._record_phase(plan, first=plan is plans[0])
                self._trainer.capture_graph(plan)
            if not self._run_epoch(plan, batches):
                self._trainer.save(plan, [LAST])
                return "stopped"
        return "target reached" if self._is_on_target() else "completed"

    def _run_epoch(self, plan: EpochPlan, batches: Iterator[Batch]) -> bool:
        """Trains, validates and saves. Returns False if the ranks agreed to stop."""
        best_before = self._best()
        if not self._trainer.train(plan, batches):
            return False
        if plan.validation is None:
            self._record_epoch("unvalidated", plan)
        elif not self.validate(plan, batches):
            return False
        self._state.epoch = plan.epoch.number + 1
        self._state.images_done = 0
        names = []
        if self._best() != best_before:
            names.append("best.pt")
        if plan.closes_phase:
            names.append(f"phase-{plan.epoch.data.start}-{plan.epoch.data.size}px.pt")
        if self._may_extend() and self._state.epoch == self._args.schedule.decay_start:
            names.append(BEFORE_DECAY)
        # A speed schedule's epoch takes seconds, so it leaves the rest to `checkpoint_every`.
        every_epoch = self._config.val_every or not self._config.checkpoint_every
        if names or every_epoch or self._trainer.save_is_due:
            self._trainer.save(plan, [*names, LAST])
        return True

    def _extend(self) -> None:
        """Goes back to before the final decay, to go on in a longer schedule."""
        state, args, images = self._state, self._args, self._trainer.train_images
        self._begin_waiting()
        rewound = self._trainer.checkpointer.rewind()
        state.epoch = args.schedule.decay_start if rewound is None else rewound
        state.extensions += 1
        self._args = make_args(args.data, args.flags, self._world.size, images, state.extensions)
        message = f"{self._shortfall()}. The run goes back to epoch {state.epoch}, "
        message += f"and decays again in a schedule of {self._args.schedule.epochs} epochs"
        if rewound is None:
            message += f". It keeps its last weights, since it has no {BEFORE_DECAY}"
        self._events.record("warning", message=message)
        self._trainer.save(self._plan, [LAST])
        self._record_start()

    def _measure_sharpness(self, sample: Sample) -> bool:
        """Logs the sharpness of the model that validation scores. False means a stop came first."""

        def end_iteration() -> None:
            self._heartbeat.beat(Stage.WAITING)
            if not self._world.all(not self._trainer.should_stop()):
                raise StoppedError
            self._heartbeat.next_round(self._state.steps, warming_up=False)

        self._heartbeat.next_round(self._state.steps, warming_up=True)
        model = self._trainer.engine.eval_model
        beat = partial(self._heartbeat.beat, Stage.COMPUTING)
        try:
            found = measure_sharpness(model, sample, self._config, self._world, beat, end_iteration)
        except StoppedError:
            return False
        self._events.record("sharpness", **found)
        return True

    def _begin_waiting(self) -> None:
        self._heartbeat.next_round(self._state.steps, warming_up=True)
        self._heartbeat.beat(Stage.WAITING)

    def _with_heartbeat(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self._heartbeat.beat(Stage.LOADING)
        for batch in batches:
            self._heartbeat.beat(Stage.COMPUTING)
            yield batch
            self._heartbeat.beat(Stage.LOADING)
        self._heartbeat.beat(Stage.WAITING)

    def _may_extend(self) -> bool:
        """True if a miss of the target would make the run go on."""
        has_more = self._state.extensions < self._config.most_extensions
        return bool(self._target and self._args.schedule.can_extend and has_more)

    def _epochs(self) -> tuple[Epoch, ...]:
        """Returns the epochs to run now. Extra epochs wait until after the last extension."""
        epochs = self._args.epochs
        return epochs[: self._args.schedule.epochs] if self._may_extend() else epochs

    def _is_on_target(self) -> bool:
        if self._config.no_early_stop or self._target is None:
            return False
        return self._best()[0] >= self._target

    def _shortfall(self) -> str:
        best = f"the best top-{self._config.metric[-1]} accuracy is {self._best()[0]:.3f}%"
        return f"{best}, short of the target of {self._target:g}%"

    def _best(self) -> tuple[float, float]:
        return self._ranking(self._state.best_top1, self._state.best_top5)

    def _ranking(self, top1: float, top5: float) -> tuple[float, float]:
        """Returns the run's metric, and then the other score, which breaks ties."""
        return (top1, top5) if self._config.metric == "top1" else (top5, top1)

    def _record_start(self) -> None:
        config, world, dataset = self._config, self._world, self._dataset
        self._events.record(
            "start",
            name=config.name,
            arch=config.arch,
            precision=config.precision,
            compress=self._trainer.engine.compression,
            device=world.device.name,
            transport=self._transport,
            machines=world.machines,
            world=world.size,
            data=located(self._args.data),  # `eval` may be run from another folder
            classes=len(dataset.classes),
            class_names=dataset.classes,
            train_images=dataset.count("train"),
            val_images=dataset.count("validation"),
            full_imagenet=dataset.is_full_imagenet,
            epochs=len(self._epochs()),
            **self._state.stored(),
            **self._target_fields(None if config.no_early_stop else self._target),
            settings=asdict(config),
            versions={"imagenet18": __version__, "torch": str(torch.__version__)},
        )

    def _record_phase(self, plan: EpochPlan, first: bool) -> None:
        data = plan.epoch.data
        self._events.record(
            "phase",
            **self._shape_fields(plan),
            global_batch=plan.epoch.global_batch,
            passes=plan.epoch.passes,
            keep_dl=data.keep_dl and not first,
            frozen=plan.epoch.frozen,
            trndir=data.trndir,
            rect_val=data.rect_val,
            images_seen=self._state.images_seen,
        )

    def _record_epoch(self, kind: str, plan: EpochPlan, **scores: Any) -> None:
        trainer = self._trainer
        self._events.record(
            kind,
            **self._shape_fields(plan),
            hours=trainer.elapsed / 3600,
            images_seen=self._state.images_seen,
            checkpoint_seconds=trainer.stall_seconds,
            **trainer.logger.epoch_figures(),
            **scores,
        )
        trainer.stall_seconds = 0.0

    def _target_fields(self, target: float | None) -> dict[str, float | None]:
        return {"target_top1": None, "target_top5": None, f"target_{self._config.metric}": target}

    def _shape_fields(self, plan: EpochPlan) -> dict[str, int]:
        epoch, world = plan.epoch, self._world
        sizes = {"size": epoch.data.size, "batch": epoch.batch}
        return {"epoch": epoch.number, **sizes, "machines": world.machines, "world": world.size}
