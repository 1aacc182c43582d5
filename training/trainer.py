"""The training loop: an epoch's steps, with their metrics, heartbeats and checkpoints."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from imagenet18.formats.states import HeartbeatWriter, Stage
from imagenet18.recipe.settings import TrainConfig
from training.checkpoint.checkpointer import Checkpointer, TrainState
from training.checkpoint.files import LAST
from training.data.loader import Batch
from training.data.sampler import EpochPlan
from training.distributed.world import World
from training.engine.engine import Engine
from training.events import EventWriter
from training.metrics import (
    AsyncMetrics,
    MetricLogger,
    Step,
    StepMetrics,
    SystemMetrics,
    Timestamps,
)
from training.optimizers import is_graphed


@dataclass
class Trainer:
    config: TrainConfig
    world: World
    engine: Engine
    checkpointer: Checkpointer
    events: EventWriter
    state: TrainState
    train_images: int
    should_stop: Callable[[], bool]
    heartbeat: HeartbeatWriter

    def __post_init__(self) -> None:
        self._clock_zero = time.monotonic() - self.state.elapsed
        self._saved_at = time.monotonic()
        self._saved_step = self.state.steps
        self.save_is_due = False  # asked for in an epoch's last steps
        self.stall_seconds = 0.0  # spent saving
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
        self.save_is_due = self._asks_to_save(last_steps)
        self.logger.flush(self.elapsed)
        return not stop

    def save(self, plan: EpochPlan, names: list[str]) -> None:
        """Starts writing a checkpoint under these names."""
        began = time.monotonic()
        self.state.elapsed = self.elapsed
        self.checkpointer.save(self.state, plan.eval_config, names)
        self._saved_at = time.monotonic()
        self._saved_step = self.state.steps
        self.stall_seconds += self._saved_at - began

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
            self.save(plan, [LAST])
        return False

    def _asks_to_save(self, arrived: list[StepMetrics]) -> bool:
        """Ignores requests that were in flight during the last save."""
        return any(each.save and each.step.overall > self._saved_step for each in arrived)
