"""Runs training steps: forward, backward, the reduction of gradients, and the weight update."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.futures import Future

from imagenet18.recipe.settings import TrainConfig
from training.checkpoint.weights import load_weights
from training.distributed.adasum import AdasumReducer
from training.distributed.gradients import (
    Bucket,
    FlatGradients,
    MeanReducer,
    Reducer,
    backward,
    backward_order,
    cut_into_buckets,
    ring_groups,
)
from training.distributed.world import World
from training.engine import graphs
from training.engine.compiling import Call, call_model, compile_call
from training.engine.graphs import GraphCheck, GraphedPass, StepGraphs
from training.engine.loss import PassInputs, mix, score, training_loss
from training.engine.optimizer import CombinedOptimizer, OverlappedOptimizer
from training.engine.update import WeightUpdate
from training.kernels import can_fuse
from training.optimizers import build_optimizers, is_graphed

_ROUNDING_ERRORS = {"fp16": 2**-10, "bf16": 2**-7}  # TF32 rounds as fp16 does


class Engine:
    """A step is `begin_step`, its passes, and `end_step`.

    None of them waits for the device, except in a step with K-FAC's eigendecompositions.
    """

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        world: World,
        size: int = 32,
        head: Collection[str] = (),
        backbone_lr_share: float = 1,
    ) -> None:
        """`size` is any image size that the model takes, and `head` names its head's tensors."""
        self._config = config
        self._world = world
        self._device = world.device
        self.model = model.to(world.device.target)
        world.broadcast_tensors([*model.parameters(), *model.buffers()])
        self.compression = config.compression(world.machines) if world.distributed else "none"
        self._one = torch.ones((), device=world.device.target)
        self._call = compile_call(split=world.machines > 1) if config.compile else call_model
        self.skipped_compiling = False  # the last pass had hooks, so it ran eagerly
        self._graphs: StepGraphs | None = None
        self._after_backward: Callable[[], None] = lambda: None
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._backbone = [parameter for name, parameter in trained.items() if name not in head]
        self._frozen = False

        scales_loss = "fp16" in (config.precision, self.compression[:4])
        lr_factors: dict[Tensor, float] = dict.fromkeys(self._backbone, backbone_lr_share)
        overlaps = config.overlap_step and world.distributed
        combine = OverlappedOptimizer if overlaps else CombinedOptimizer
        optimizers = build_optimizers(model, config, world)
        self._optimizer = combine(model, optimizers, lr_factors, scales_loss)
        self.notes = self._optimizer.notes
        self.gradients = FlatGradients(self._bucket_groups([*trained.values()], size))
        self._update = WeightUpdate(
            model, config, self._optimizer, self.gradients.flat, scales_loss
        )
        self._stages = self._update.stages()
        self.eval_model = self._update.eval_model
        self.bn_stats = self._update.bn_stats
        self.reducer = _choose_reducer(config, world, self.compression, self._update.loss_scale)

    def on_last_gradient(self, action: Callable[[], None]) -> None:
        """Calls `action` when a step's last backward pass ends, and only the reduction is left."""
        self._after_backward = action

    def begin_training(self, frozen: bool) -> None:
        """Sets the model's mode. If `frozen`, only the head changes, not even batch norm."""
        self.model.train(not frozen)
        if frozen == self._frozen:
            return
        self._frozen = frozen
        for parameter in self._backbone:
            parameter.requires_grad_(not frozen)
        self.gradients.attach()
        self._stages = self._update.stages()
        self._graphs = None

    def begin_step(self, lr: float, momentum: float | None = None) -> None:
        self._optimizer.begin_step(lr, self._config.momentum if momentum is None else momentum)

    def forward_backward(
        self,
        images: Tensor,
        labels: Tensor,
        weight: float,
        reduce: bool,
        ragged: bool = False,
        seed: int = 0,
    ) -> Tensor:
        """Adds one pass's gradients, and returns its score. Only a step's last pass reduces.

        `seed` decides mixing and dropout, so that a checkpoint needs no generator's state.
        """
        config, own_share = self._config, self._one
        self._device.seed(seed)
        if config.mixup or config.cutmix:
            images, share = mix(images, config.mixup, config.cutmix, seed)
            own_share = self._one * share
        inputs = PassInputs(images, labels, own_share, self._update.loss_scale[0] * weight)
        # A ragged shape is too rare to repay cuDNN's search or a compilation.
        self._device.autotune(not ragged)
        with self._optimizer.observing(len(images), inputs.loss_factor) as has_hooks:
            self.skipped_compiling = has_hooks and config.compile
            if has_hooks:  # neither a graph nor compiled code would call them
                return self._run_pass(inputs, reduce, None, call_model)
        graph = self._graphs.graphed_pass if self._graphs else None
        graph = graph if graph and graph.shape == images.shape else None
        return self._run_pass(inputs, reduce, graph, call_model if ragged else self._call)

    def end_step(self) -> Tensor:
        """Updates the weights. Returns whether an overflow skipped it, and the loss scale."""
        for stage in self._graphs.stages if self._graphs else self._stages:
            stage.run()
        self.reducer.commit(self._optimizer.skipped)
        return torch.cat([self._optimizer.skipped, self._update.loss_scale])

    def capture_graph(self, batch: int, size: int) -> GraphCheck:
        """Graphs steps of this shape, if the check allows. Changes no training state."""

        def run_pass(graph: GraphedPass | None) -> None:
            self._run_pass(inputs, True, graph, self._call)
            self._discard_gradients()

        self._graphs = None  # frees the last phase's memory
        self._device.autotune(True)
        self.model.train(not self._frozen)
        inputs = self._random_inputs(batch, size, seed=2)
        candidates = {"a CUDA graph": partial(self._capture, inputs, fused=False)}
        if not self._config.compile and can_fuse(self.model, self._device):
            candidates = {"fused kernels": partial(self._capture, inputs, fused=True)} | candidates
        with graphs.nonzero_weights(self.model):
            check = graphs.first_sound(candidates, run_pass, self._world)
        self._discard_gradients()
        self._graphs = check.graphs
        return check

    def is_finite(self) -> bool:
        tensors = [*self.model.parameters(), self.bn_stats.get()]
        return bool(torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all())

    def state(self, resumable: bool) -> dict[str, Any]:
        """Returns live tensors. `model` is what validation scores: with EMA, the average."""
        state: dict[str, Any] = {"model": self.eval_model.state_dict()}
        if resumable:
            state["optimizer_state"] = self._optimizer.state()
            state["scaler"] = self._update.scaler_state()
        ema = self._update.ema
        if resumable and ema:
            state |= {"training_model": self.model.state_dict(), "ema_updates": ema.updates}
        return state

    def load_weights(self, saved: dict[str, Any], origin: str) -> None:
        for model in dict.fromkeys([self.model, self.eval_model]):
            load_weights(model, saved["model"], origin, self._config.arch)
        self.bn_stats.set(self.bn_stats.get())

    def load_training_state(self, saved: dict[str, Any]) -> None:
        """Loads the rest of a resumable checkpoint, after `load_weights`."""
        self._optimizer.load_state(saved["optimizer_state"])
        self._update.load_scaler_state(saved.get("scaler", {}))
        if ema := self._update.ema:
            self.model.load_state_dict(saved["training_model"])
            ema.updates.copy_(saved["ema_updates"])
            self.bn_stats.set(self.bn_stats.get())

    def _run_pass(
        self, inputs: PassInputs, reduce: bool, graph: GraphedPass | None, call: Call
    ) -> Tensor:
        buckets = self.gradients.buckets if reduce and self._world.distributed else []
        reductions: list[Future[Tensor]] = []

        def start_reduction(number: int) -> None:
            with graph.after_bucket(number) if graph else nullcontext():
                reductions.append(self._reduce(buckets[number]))

        if graph:
            scored = graph.replay(inputs)
            for number in range(len(buckets)):
                start_reduction(number)
        else:
            loss, scored = self._forward(call, self.model, inputs)
            backward(loss, [bucket.parameters for bucket in buckets], start_reduction)
        if reduce:
            self._after_backward()
        for reduction in reductions:
            reduction.wait()
        return scored

    def _forward(self, call: Call, model: nn.Module, inputs: PassInputs) -> tuple[Tensor, Tensor]:
        with self._device.autocast(self._config.precision):
            logits = call(model, inputs.images)
        loss = training_loss(logits, inputs, self._config)
        return loss * inputs.loss_factor, score(logits.detach(), inputs.labels, loss.detach())

    def _reduce(self, bucket: Bucket) -> Future[Tensor]:
        sizes = [parameter.numel() for parameter in bucket.parameters]
        reduced = self.reducer.reduce(bucket.gradients, bucket.index, sizes)
        return self._optimizer.after_reduction(reduced, bucket.parameters)

    def _bucket_groups(self, trained: list[Tensor], size: int) -> list[list[Tensor]]:
        if not self._world.distributed:
            return [trained]
        self.model.eval()
        image = self._device.images(np.zeros((1, size, size, 3), np.uint8))
        ordered = backward_order(trained, self.model(image).sum())
        self.model.train()
        # Within a machine, one message costs less than the host's work for several would.
        graphed = is_graphed(self._config, self._world)
        if graphed and self._world.machines == 1 and not self._config.overlap_step:
            return [ordered]
        return cut_into_buckets(ordered)

    def _capture(self, inputs: PassInputs, fused: bool) -> StepGraphs:
        """Captures a step and checks it on `inputs`, which differ from those that it captures."""
        self._discard_gradients()
        stages = graphs.capture_update(self._update, self._config.momentum, self._device)
        example = self._random_inputs(len(inputs.images), inputs.images.shape[2], seed=1)
        forward = partial(self._forward, self._call)
        graph = GraphedPass(self.model, forward, example, self.gradients, self._device, fused)
        # Run after the capture, these also show that an eager pass still fits beside the graph.
        expected = nudged = self._trial(inputs, None)
        if fused:
            error = _ROUNDING_ERRORS.get(str(self._config.precision), _ROUNDING_ERRORS["fp16"])
            images = inputs.images * (1 + error * torch.randn_like(inputs.images))
            nudged = self._trial(inputs._replace(images=images), None)
        self._trial(inputs, graph)  # a graph that keeps anything is right the first time
        graphs.check_pass(self._trial(inputs, graph), expected, nudged)
        return StepGraphs(graph, stages)

    def _trial(self, inputs: PassInputs, graph: GraphedPass | None) -> list[Tensor]:
        """Returns a pass's score, its change in batch norm's statistics, and each gradient."""
        self._discard_gradients()
        self._device.seed(0)
        before = self.bn_stats.get()
        with graphs.restoring(self.model.buffers()):
            scored = self._run_pass(inputs, False, graph, self._call)
            change = self.bn_stats.get() - before
        return [scored, change, *(view.clone() for view in self.gradients.views.values())]

    def _random_inputs(self, batch: int, size: int, seed: int) -> PassInputs:
        random = np.random.default_rng(seed)
        images = self._device.images(random.integers(256, size=(batch, size, size, 3), dtype="u1"))
        labels = self._device.upload(random.integers(2, size=batch))
        return PassInputs(images, labels, self._one / (1 + seed), self._one * 16 * seed)

    def _discard_gradients(self) -> None:
        self.gradients.flat.zero_()
        self.reducer.discard()


def _choose_reducer(
    config: TrainConfig, world: World, compression: str, loss_scale: Tensor
) -> Reducer:
    if config.reduce == "adasum" and world.distributed and world.machines > 1:
        return AdasumReducer(world, compression)
    groups = ring_groups(world) if config.striped and world.distributed else [None]
    return MeanReducer(world, compression, groups, loss_scale)
