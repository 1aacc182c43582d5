"""torch.compile for the training shapes. A machine compiles each once, and ahead of its use."""

import json
import os
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from imagenet18 import bundle
from imagenet18.formats import locks
from imagenet18.recipe.schedule import Epoch
from imagenet18.recipe.settings import TrainConfig
from training.devices import choose_device
from training.distributed.gradients import BUCKET_BYTES, FIRST_BUCKET_BYTES
from training.distributed.world import World
from training.models import build_model

Call = Callable[[nn.Module, Tensor], Tensor]
Backend = Callable[[Any, list[Any]], Any]

_MOST_COMPILED_SHAPES = 64


def call_model(model: nn.Module, images: Tensor) -> Tensor:
    logits: Tensor = model(images)
    return logits


def compile_call(split: bool, wrap: Callable[[Backend], Backend] = lambda same: same) -> Call:
    """Compiles `call_model`. With `split`, into a graph for each bucket, so reductions overlap."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    torch.compiler.config.recompile_limit = _MOST_COMPILED_SHAPES
    backend: Backend = _inductor
    if split:
        backend = DDPOptimizer(BUCKET_BYTES, _inductor, FIRST_BUCKET_BYTES).compile_fn
    return torch.compile(call_model, dynamic=False, backend=wrap(backend))


@contextmanager
def precompiling(
    epochs: tuple[Epoch, ...], classes: int, config: TrainConfig, world: World
) -> Iterator[None]:
    """Runs one process on each node that puts the shapes after the first in Inductor's cache."""
    shapes = dict.fromkeys(epoch.pass_shape for epoch in epochs if not epoch.frozen)
    later = [shape for shape in shapes if epochs[0].frozen or shape != epochs[0].pass_shape]
    if not (config.compile and later) or world.local_rank:
        yield
        return
    arguments = {
        "arch": config.arch,
        "classes": classes,
        "blurpool": config.blurpool,
        "precision": config.precision,
        "device": world.device.target.type,
        "split": world.machines > 1,
        "threads": torch.get_num_threads(),
        "shapes": later,
    }
    argv = [sys.executable, "-m", "training.tools", "precompile", json.dumps(arguments)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(bundle.ROOT), *sys.path])}
    # If it fails, the ranks compile each shape when they reach it.
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as helper:
        try:
            yield
        finally:
            helper.kill()


def _inductor(graph: Any, inputs: list[Any]) -> Any:
    """Compiles forward and backward, while other processes wait to find them in the cache."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    shapes = [getattr(each, "shape", None) for each in inputs]
    lock = Path(cache_dir(), f"{zlib.crc32(str(shapes).encode()):x}.lock")
    # The cache's key covers this setting, so every process must compile with it.
    at_once = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with locks.first_alone(lock), at_once:
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)


class _CompiledError(Exception):
    """Ends a call before it allocates activations on a GPU that a rank is training on."""


def precompile(
    arch: str,
    classes: int,
    blurpool: bool,
    precision: str,
    device: str,
    split: bool,
    threads: int,
    shapes: list[list[int]],
) -> dict[str, Any]:
    """Compiles a model's training shapes into Inductor's cache, without running them."""
    torch.set_num_threads(threads)  # a CPU's kernels are written for that many
    processor = choose_device(device, local_rank=0)
    processor.autotune(True)
    model = build_model(arch, classes, blurpool=blurpool).to(processor.target)
    call = compile_call(split, _without_running)
    for batch, size in shapes:
        images = processor.images(np.zeros((batch, size, size, 3), np.uint8))
        with processor.autocast(precision), suppress(_CompiledError):
            call(model, images)
    return {"shapes": shapes}


def _without_running(backend: Backend) -> Backend:
    def refuse_to_run(*_: object) -> NoReturn:
        raise _CompiledError

    def compile_only(graph: Any, inputs: list[Any]) -> Any:
        backend(graph, inputs)
        return refuse_to_run

    return compile_only
