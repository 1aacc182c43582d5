"""The training loop: steps, validation and checkpoints, epoch after epoch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch

from imagenet18.errors import Error
from imagenet18.formats.heartbeat import HeartbeatWriter, Stage
from imagenet18.formats.job import BEFORE_DECAY
from imagenet18.recipe.settings import TrainConfig
from training.checkpoint.checkpointer import Checkpointer, TrainState
from training.checkpoint.files import LAST
from training.data.loader import Batch
from training.data.sampler import EpochPlan
from training.distributed.world import World
from training.engine.engine import Engine
from training.metrics.async_metrics import AsyncMetrics, Step, StepMetrics, Timestamps
from training.metrics.events import EventWriter
from training.metrics.logger import MetricLogger
from training.metrics.system_metrics import SystemMetrics
from training.optimizers import is_graphed
from training.sharpness import Sample, measure_sharpness
from training.validation import Scores, validate

Reason = Literal["completed", "target reached", "stopped"]


class _StoppedError(Exception):
    """The ranks have agreed to stop."""


@dataclass
class Trainer:
    config: TrainConfig
    world: World
    engine: Engine
    checkpointer: Checkpointer
    events: EventWriter
    state: TrainState
    classes: list[str]
    train_images: int
    val_images: int
    full_imagenet: bool
    target: float | None  # of `config.metric`
    should_stop: Callable[[], bool]
    heartbeat: HeartbeatWriter

    def __post_init__(self) -> None:
        self._clock_zero = time.monotonic() - self.state.elapsed
        self._saved_at = time.monotonic()
        self._saved_step = self.state.steps
        self._save_is_due = False  # asked for in an epoch's last steps
        self._stall_seconds = 0.0
        self.engine_seconds = 0.0  # on the host, in forward, backward and the optimiser
        self._slow_steps = 0  # how many more steps get the longer stall timeout
        self._computed: Any = None
        self.logger = MetricLogger(
            self.events, self.config.print_freq, SystemMetrics(self.world.device).read
        )
        self._async_metrics = AsyncMetrics(self.world)
        self.engine.on_last_gradient(self._note_last_gradient)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._clock_zero

    @property
    def targets(self) -> dict[str, float | None]:
        """The target, as events give it."""
        unset: dict[str, float | None] = {"target_top1": None, "target_top5": None}
        return unset | {f"target_{self.config.metric}": self.target}

    @property
    def may_extend(self) -> bool:
        """True if a miss of the target would make the run go on."""
        return bool(self.target) and self.state.extensions < self.config.most_extensions

    def run(self, plans: list[EpochPlan], batches: Iterator[Batch]) -> Reason:
        """Trains to the end. `plans` has at least the last epoch, even if that is already done."""
        self._plan = plans[0]
        epochs = plans[-1].epoch.number + 1
        self.logger.length = {"epochs": epochs, "extensions": self.state.extensions}
        decay_start = plans[-1].epoch.lr_phase.start if self.may_extend else None
        for plan in (each for each in plans if each.epoch.number >= self.state.epoch):
            if self._on_target():
                break
            self._plan = plan
            if plan.opens_phase:
                self._announce_phase(plan, first=plan is plans[0])
                self.capture_graph(plan)
            if not self._run_epoch(plan, batches, plan.epoch.number + 1 == decay_start):
                self._save(plan, [LAST])
                return "stopped"
        return "target reached" if self._on_target() else "completed"

    def extend(self, decay_start: int, epochs: int) -> None:
        """Goes back to before the final decay, to go on in a schedule of this many epochs."""
        self.heartbeat.next_round(self.state.steps, warming_up=True)
        self.heartbeat.beat(Stage.WAITING)
        rewound = self.checkpointer.rewind()
        self.state.epoch = decay_start if rewound is None else rewound
        self.state.extensions += 1
        message = f"{self._shortfall()}. The run goes back to epoch {self.state.epoch}, "
        message += f"and decays again in a schedule of {epochs} epochs"
        if rewound is None:
            message += f". It keeps its last weights, since it has no {BEFORE_DECAY}"
        self.events.record("warning", message=message)
        self._save(self._plan, [LAST])

    def finish(self, reason: Reason) -> None:
        self.heartbeat.next_round(self.state.steps, warming_up=True)
        self.heartbeat.beat(Stage.WAITING)
        self._save(self._plan, ["final.pt"])
        self.checkpointer.finish()
        if reason == "completed" and self.target and self._best()[0] < self.target:
            self.events.record("warning", message=self._shortfall())
        self.events.record("end", reason=reason, elapsed=self.elapsed)

    def capture_graph(self, plan: EpochPlan) -> None:
        """With `cuda_graphs`, captures and checks the phase's step, and logs the outcome."""
        if not is_graphed(self.config, self.world):
            return
        self.heartbeat.next_round(self.state.steps, warming_up=True)
        self.heartbeat.beat(Stage.COMPUTING)
        self.engine.begin_training(plan.epoch.frozen)
        batch, size = plan.epoch.pass_shape
        began = time.monotonic()
        check = self.engine.capture_graph(batch, size)
        self.events.record(
            "graph",
            size=size,
            batch=batch,
            used=bool(check.graphs),
            fused=bool(check.graphs and check.graphs.graphed_pass.fused),
            eager_seconds=check.eager_seconds,
            graph_seconds=check.graph_seconds,
            pause_seconds=time.monotonic() - began,
        )
        for given_up, problem in check.problems.items():
            message = f"all ranks run {size} px without {given_up}, because {problem}"
            self.events.record("warning", message=message)

    def train(self, plan: EpochPlan, batches: Iterator[Batch]) -> bool:
        """Runs an epoch's steps. Returns False if the ranks agreed to stop."""
        epoch = plan.epoch
        state = self.state
        steps = plan.epoch.steps(self.train_images)
        self.logger.begin_epoch(epoch.number, steps)
        self.engine.begin_training(epoch.frozen)
        if plan.opens_phase:
            self._slow_steps = 3
        stop, mark = False, time.monotonic()
        for start in plan.starts:
            self.heartbeat.next_round(state.steps, warming_up=self._slow_steps > 0)
            number = start // epoch.global_batch + 1
            lr = epoch.lr(number, steps)
            momentum = epoch.momentum(number, steps, self.config.momentum)
            self.engine.begin_step(lr, momentum)
            score, images, waited, timestamps = self._passes(batches)
            with self._in_engine():
                scaling = self.engine.end_step()
            if not self.engine.skipped_compiling:
                self._slow_steps -= 1
            state.images_done = min(start + epoch.global_batch, self.train_images)
            state.steps += 1
            state.images_seen += images

            began, mark = mark, time.monotonic()
            step = Step(
                number=number,
                overall=state.steps,
                lr=lr,
                momentum=momentum,
                images=images,
                images_seen=state.images_seen,
                seconds=mark - began,
                data_seconds=waited,
                timestamps=timestamps,
            )
            due = 0 < self.config.checkpoint_every <= mark - self._saved_at
            arrived = self._async_metrics.add(step, score, scaling, self.should_stop(), due)
            if stop := self._handle_metrics(arrived, plan):
                break
        mark = time.monotonic()
        last_steps = self._async_metrics.drain()
        self.logger.add_seconds(time.monotonic() - mark)  # a GPU had yet to finish them
        stop |= self._handle_metrics(last_steps, None)
        self._save_is_due = self._asks_to_save(last_steps)
        self.logger.flush(self.elapsed)
        return not stop

    def validate(self, plan: EpochPlan, batches: Iterator[Batch]) -> Scores | None:
        """Validates, logs the scores and keeps the best. Returns None if a stop cut it short."""
        began = time.monotonic()
        engine = self.engine
        world = self.world
        self.heartbeat.next_round(self.state.steps, warming_up=plan.opens_phase)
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
            self.config.precision,
            plan.eval_config.flip,
            self.should_stop,
        )
        if scores.interrupted:
            engine.bn_stats.set(own_stats)
            return None
        if scores.images != self.val_images and not self.config.short_epoch:
            raise Error(
                f"the ranks validated {scores.images:,} images, not {self.val_images:,}",
                "give every node the same copy of the data",
            )
        state = self.state
        if self._ranking(scores.top1, scores.top5) > self._best():
            state.best_top1, state.best_top5 = scores.top1, scores.top5
            self.events.record(
                "classes",
                epoch=plan.epoch.number,
                images_seen=state.images_seen,
                **scores.by_class(self.classes),
            )
        self._record_epoch(
            "epoch",
            plan,
            top1=scores.top1,
            top5=scores.top5,
            loss=scores.loss,
            best_top1=state.best_top1,
            best_top5=state.best_top5,
            **self.targets,
            val_images=scores.images,
            full_imagenet=self.full_imagenet,
            top1_hits=scores.top1_hits,
            top5_hits=scores.top5_hits,
            validation=asdict(plan.eval_config),
            validation_seconds=time.monotonic() - began,
        )
        return scores

    def measure_sharpness(self, sample: Sample) -> bool:
        """Logs the sharpness of the model that validation scores. False means a stop came first."""

        def end_iteration() -> None:
            self.heartbeat.beat(Stage.WAITING)
            if not self.world.all(not self.should_stop()):
                raise _StoppedError
            self.heartbeat.next_round(self.state.steps, warming_up=False)

        self.heartbeat.next_round(self.state.steps, warming_up=True)
        model, beat = self.engine.eval_model, partial(self.heartbeat.beat, Stage.COMPUTING)
        try:
            found = measure_sharpness(model, sample, self.config, self.world, beat, end_iteration)
        except _StoppedError:
            return False
        self.events.record("sharpness", **found)
        return True

    def _run_epoch(self, plan: EpochPlan, batches: Iterator[Batch], before_decay: bool) -> bool:
        state, names = self.state, []
        best_before = self._best()
        if not self.train(plan, batches):
            return False
        if plan.validation is None:
            self._record_epoch("unvalidated", plan)
        elif not self.validate(plan, batches):
            return False
        if self._best() != best_before:
            names.append("best.pt")
        if plan.closes_phase:
            names.append(f"phase-{plan.epoch.data.start}-{plan.epoch.data.size}px.pt")
        if before_decay:
            names.append(BEFORE_DECAY)
        state.epoch = plan.epoch.number + 1
        state.images_done = 0
        # A speed schedule's epoch takes seconds, so it leaves the rest to `checkpoint_every`.
        config = self.config
        every_epoch = config.val_every or not config.checkpoint_every
        if names or every_epoch or self._save_is_due:
            self._save(plan, [*names, LAST])
        return True

    def _passes(self, batches: Iterator[Batch]) -> tuple[torch.Tensor, int, float, Timestamps]:
        """Runs one step's passes. Returns its score, images, wait for data and timestamps."""
        device = self.world.device
        scores = []
        images = 0
        waited = 0.0
        begun, ends_step = device.now(), False
        while not ends_step:
            self.heartbeat.beat(Stage.LOADING)
            asked = time.monotonic()
            spec, pixels, labels = next(batches)
            waited += time.monotonic() - asked
            self.heartbeat.beat(Stage.COMPUTING)
            ends_step = spec.ends_step
            inputs = device.images(pixels), device.upload(labels)
            with self._in_engine():
                scores.append(
                    self.engine.forward_backward(
                        *inputs, spec.weight, ends_step, spec.ragged, spec.pass_seed
                    )
                )
            images += len(labels) * self.world.size
        return sum(scores[1:], scores[0]), images, waited, (begun, self._computed, device.now())

    @contextmanager
    def _in_engine(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.engine_seconds += time.monotonic() - began

    def _note_last_gradient(self) -> None:
        self._computed = self.world.device.now()
        self.heartbeat.beat(Stage.WAITING)

    def _handle_metrics(self, arrived: list[StepMetrics], plan: EpochPlan | None) -> bool:
        """Logs steps and acts on the ranks' flags; saves only with a `plan`. True means stop."""
        self.logger.add(arrived, self.elapsed)
        if any(metrics.stop for metrics in arrived):
            return True
        if plan and self._asks_to_save(arrived):
            self._save(plan, [LAST])
        return False

    def _asks_to_save(self, arrived: list[StepMetrics]) -> bool:
        """Ignores requests that were in flight during the last save."""
        return any(each.save and each.step.overall > self._saved_step for each in arrived)

    def _with_heartbeat(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self.heartbeat.beat(Stage.LOADING)
        for batch in batches:
            self.heartbeat.beat(Stage.COMPUTING)
            yield batch
            self.heartbeat.beat(Stage.LOADING)
        self.heartbeat.beat(Stage.WAITING)

    def _shortfall(self) -> str:
        best = f"the best top-{self.config.metric[-1]} accuracy is {self._best()[0]:.3f}%"
        return f"{best}, short of the target of {self.target:g}%"

    def _on_target(self) -> bool:
        if self.config.no_early_stop or self.target is None:
            return False
        return self._best()[0] >= self.target

    def _best(self) -> tuple[float, float]:
        return self._ranking(self.state.best_top1, self.state.best_top5)

    def _ranking(self, top1: float, top5: float) -> tuple[float, float]:
        """Returns the run's metric, and then the other score, which breaks ties."""
        return (top1, top5) if self.config.metric == "top1" else (top5, top1)

    def _save(self, plan: EpochPlan, names: list[str]) -> None:
        began = time.monotonic()
        self.state.elapsed = self.elapsed
        self.checkpointer.save(self.state, plan.eval_config, names)
        self._saved_at = time.monotonic()
        self._saved_step = self.state.steps
        self._stall_seconds += self._saved_at - began

    def _announce_phase(self, plan: EpochPlan, first: bool) -> None:
        data = plan.epoch.data
        self.events.record(
            "phase",
            **self._shape(plan),
            global_batch=plan.epoch.global_batch,
            passes=plan.epoch.passes,
            keep_dl=data.keep_dl and not first,
            frozen=plan.epoch.frozen,
            trndir=data.trndir,
            rect_val=data.rect_val,
            images_seen=self.state.images_seen,
        )

    def _record_epoch(self, kind: str, plan: EpochPlan, **scores: Any) -> None:
        stalled = self._stall_seconds
        self._stall_seconds = 0.0
        self.events.record(
            kind,
            **self._shape(plan),
            hours=self.elapsed / 3600,
            images_seen=self.state.images_seen,
            checkpoint_seconds=stalled,
            **self.logger.epoch_figures(),
            **scores,
        )

    def _shape(self, plan: EpochPlan) -> dict[str, int]:
        epoch, world = plan.epoch, self.world
        sizes = {"size": epoch.data.size, "batch": epoch.batch}
        return {"epoch": epoch.number, **sizes, "machines": world.machines, "world": world.size}
