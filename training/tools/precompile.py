"""Compiles a model's training shapes into Inductor's cache, without running them."""

from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch

from training.devices import choose_device
from training.engine.compiling import Backend, compile_call
from training.models import build_model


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
