"""Runs training steps: forward, backward, gradient reduction, loss scale, optimiser and EMA."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imagenet18.recipe.settings import TrainConfig
from training.checkpoint.weights import load_weights
from training.distributed.adasum import AdasumReducer
from training.distributed.gradients import MeanReducer, Reducer, ring_groups
from training.distributed.parallel import DataParallel
from training.distributed.world import World
from training.engine.bn_stats import BatchNormStats
from training.engine.compiling import Call, call_model, compile_call, splits_graph
from training.engine.ema import Ema
from training.engine.graphs import GraphCheck, GraphedPass, capture_and_check, nonzero_weights
from training.engine.loss import PassInputs, score, training_loss
from training.engine.mixing import mix
from training.engine.optimizer import CombinedOptimizer
from training.engine.overlap import OverlappedOptimizer
from training.optimizers import build_optimizers

# From the usual 65,536 the first steps overflow, and a whole run has only about 3,200.
_FIRST_LOSS_SCALE = 1024.0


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
        self._device = device = world.device
        self.model = model.to(device.target)
        self.compression = config.compression(world.machines) if world.distributed else "none"
        self._scaler = torch.amp.GradScaler(
            device.target.type,
            init_scale=config.loss_scale or _FIRST_LOSS_SCALE,
            enabled="fp16" in (config.precision, self.compression[:4]),
        )
        self._one = torch.ones(1, device=device.target)
        self._call = compile_call(splits_graph(config, world)) if config.compile else call_model
        self.skipped_compiling = False  # the last pass had hooks, so it ran eagerly
        self._graph: GraphedPass | None = None
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._head = [parameter for name, parameter in trained.items() if name in head]
        self._backbone = [parameter for name, parameter in trained.items() if name not in head]
        self._frozen = False
        self._after_backward: Callable[[], None] = lambda: None
        lr_factors: dict[Tensor, float] = dict.fromkeys(self._backbone, backbone_lr_share)
        combine = OverlappedOptimizer if config.overlap_step else CombinedOptimizer
        self._optimizer = combine(model, build_optimizers(model, config, world), lr_factors)
        self.notes = self._optimizer.notes
        self.reducer = _choose_reducer(config, world, self.compression, self._loss_scale)
        self._parallel = self._replicate(size) if world.distributed else None
        self._ema = Ema(model, config.ema) if config.ema else None
        self.eval_model = self._ema.model if self._ema else self.model
        self.bn_stats = BatchNormStats(dict.fromkeys([self.model, self.eval_model]), device.target)

    def on_last_gradient(self, action: Callable[[], None]) -> None:
        """Calls `action` when backward reaches the first layer, and only the reduction is left."""
        first = next(p for p in self.model.parameters() if p.requires_grad)
        first.register_hook(lambda _: action())  # type: ignore[no-untyped-call]
        self._after_backward = action

    def begin_training(self, frozen: bool) -> None:
        """Sets the model's mode. If `frozen`, only the head changes, not even batch norm."""
        self._frozen = frozen
        self.model.train(not frozen)
        for parameter in self._backbone:
            parameter.requires_grad_(not frozen)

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
        inputs = PassInputs(images, labels, own_share[0], self._loss_scale()[0] * weight)
        # A ragged shape is too rare to repay cuDNN's search or a compilation.
        self._device.autotune(not ragged)
        with self._optimizer.observing(len(images), inputs.loss_factor) as has_hooks:
            self.skipped_compiling = has_hooks and config.compile
            if has_hooks:  # neither a graph nor compiled code would call them
                return self._run_pass(inputs, reduce, None, call_model)
        graph = self._graph if self._graph and self._graph.shape == images.shape else None
        return self._run_pass(inputs, reduce, graph, call_model if ragged else self._call)

    def end_step(self) -> Tensor:
        """Updates the weights. Returns whether an overflow skipped it, and the loss scale."""
        config = self._config
        optimizer: Any = self._optimizer
        self._scaler.unscale_(optimizer)
        if config.clip_grad:
            nn.utils.clip_grad_norm_(optimizer.parameters, config.clip_grad)
        self._scaler.step(optimizer)
        self.reducer.commit(optimizer.skipped)
        self._scaler.update(config.loss_scale)
        optimizer.zero_grad()
        if config.precision == "fp16":
            self.bn_stats.undo_overflow()
        if self._ema:
            self._ema.update(optimizer.skipped)
        return torch.cat([optimizer.skipped, self._loss_scale()])

    def capture_graph(self, batch: int, size: int) -> GraphCheck:
        """Graphs passes of this shape, if the check allows. Changes no training state."""

        def capture() -> GraphedPass:
            example = self._random_inputs(batch, size, seed=1)
            return GraphedPass(
                self.model, partial(self._forward, self._call), example, self._device
            )

        def run_pass(graph: GraphedPass | None) -> None:
            self._run_pass(inputs, True, graph, self._call)
            self._discard_gradients()

        self._graph = None  # frees the last phase's memory
        self._device.autotune(True)
        self.model.train(not self._frozen)
        inputs = self._random_inputs(batch, size, seed=2)
        with nonzero_weights(self.model):
            check = capture_and_check(capture, run_pass, inputs, self._world)
        self._graph = check.graph
        return check

    def is_finite(self) -> bool:
        tensors = [*self.model.parameters(), self.bn_stats.get()]
        return bool(torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all())

    def state(self, resumable: bool) -> dict[str, Any]:
        """Returns live tensors. `model` is what validation scores: with EMA, the average."""
        state: dict[str, Any] = {"model": self.eval_model.state_dict()}
        if resumable:
            state["optimizer_state"] = self._optimizer.state()
            state["scaler"] = self._scaler.state_dict()
        if resumable and self._ema:
            state |= {"training_model": self.model.state_dict(), "ema_updates": self._ema.updates}
        return state

    def load_weights(self, saved: dict[str, Any], origin: str) -> None:
        for model in dict.fromkeys([self.model, self.eval_model]):
            load_weights(model, saved["model"], origin, self._config.arch)
        self.bn_stats.set(self.bn_stats.get())

    def load_training_state(self, saved: dict[str, Any]) -> None:
        """Loads the rest of a resumable checkpoint, after `load_weights`."""
        self._optimizer.load_state(saved["optimizer_state"])
        if saved.get("scaler") and not self._config.loss_scale:
            self._scaler.load_state_dict(saved["scaler"])
        if self._ema:
            self.model.load_state_dict(saved["training_model"])
            self._ema.updates.copy_(saved["ema_updates"])
            self.bn_stats.set(self.bn_stats.get())

    def _run_pass(
        self, inputs: PassInputs, reduce: bool, graph: GraphedPass | None, call: Call
    ) -> Tensor:
        forward: Callable[[], Any]
        if graph:
            forward = partial(graph.replay, inputs)
        else:
            forward = partial(self._forward, call, self.model, inputs)
        parallel = None if self._frozen else self._parallel
        outputs = parallel.forward(forward, reduce) if parallel else forward()
        if graph:
            scored, *gradients = outputs
            # Through autograd, so that accumulation and DDP's hooks work as in an eager pass.
            trained = [p for p in self.model.parameters() if p.requires_grad]
            torch.autograd.backward(trained, gradients)
        else:
            loss, scored = outputs
            loss.backward()
        if self._frozen and reduce:
            self._after_backward()
            if self._parallel:  # DDP would wait for the frozen layers' gradients too
                self.reducer.reduce_now([p.grad for p in self._head if p.grad is not None])
        return scored.clone() if graph else scored

    def _forward(self, call: Call, model: nn.Module, inputs: PassInputs) -> tuple[Tensor, Tensor]:
        with self._device.autocast(self._config.precision):
            logits = call(model, inputs.images)
        loss = training_loss(logits, inputs, self._config)
        return loss * inputs.loss_factor, score(logits.detach(), inputs.labels, loss.detach())

    def _loss_scale(self) -> Tensor:
        return self._scaler.scale(self._one)

    def _random_inputs(self, batch: int, size: int, seed: int) -> PassInputs:
        random = np.random.default_rng(seed)
        images = self._device.images(random.integers(256, size=(batch, size, size, 3), dtype="u1"))
        labels = self._device.upload(random.integers(2, size=batch))
        return PassInputs(images, labels, self._one[0] / (1 + seed), self._one[0] * 16 * seed)

    def _discard_gradients(self) -> None:
        self._optimizer.zero_grad()
        self.reducer.discard()

    def _replicate(self, size: int) -> DataParallel:
        parallel = DataParallel(self.model, self.reducer, self._optimizer.on_reduced)
        # DDP regroups its buckets after its first step, which changes the order of sums. Taking
        # that step here makes a resumed run add up exactly as an unbroken one does.
        self.model.eval()
        image = self._device.images(np.zeros((1, size, size, 3), np.uint8))
        parallel.forward(partial(self.model, image), reduce=True).sum().backward()
        self._discard_gradients()
        self.model.train()
        return parallel


def _choose_reducer(
    config: TrainConfig, world: World, compression: str, loss_scale: Callable[[], Tensor]
) -> Reducer:
    if config.reduce == "adasum" and world.machines > 1:
        return AdasumReducer(world, compression)
    groups = ring_groups(world) if config.striped and world.distributed else [None]
    return MeanReducer(world, compression, groups, loss_scale)
