"""Profiles ten training steps on a GPU, and sums the kernels' times by family.

    python -m benchmarks.step_profile SIZE BATCH [TRAINER FLAGS]

Its last line is JSON, with milliseconds a step.
"""

import json
import re
import sys
import time
from collections import Counter

import numpy as np
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.settings import combine
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.models import build_model

STEPS = 10
# The first that matches a kernel's name. cuDNN runs some 1 x 1 convolutions as cuBLAS's products.
FAMILIES = {
    "Batch norm, with what is fused into it": r"batch_?norm|bn_|_norm_|^triton_",
    "Pooling": r"pool",
    "Convolutions and products": r"conv|cudnn|gemm|xmma|cutlass|nvjet|cublas|[dw]grad|nhwc|splitK",
    "Lists of tensors, as in the optimiser": r"multi_tensor",
    "Other": r"",
}


def kernel_milliseconds(step):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    kernels = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and "HtoD" not in event.name:
            kernels[event.name] += event.device_time / 1e3 / STEPS
    return kernels


def by_family(kernels):
    families = dict.fromkeys(FAMILIES, 0)
    for name, milliseconds in kernels.items():
        family = next(key for key, pattern in FAMILIES.items() if re.search(pattern, name))
        families[family] += milliseconds
    return families


def profile_step(size, batch, argv):
    config = combine({}, parse_flags(argv)[0], on_gpu=True)
    device = choose_device("cuda", 0)
    engine = Engine(build_model(config.arch, 1000), config, World(device))
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(batch, size, size, 3), dtype="u1")
    labels = random.integers(1000, size=batch)

    def step():
        engine.begin_step(1e-3)
        engine.forward_backward(device.images(pixels), device.upload(labels), 1, True)
        engine.end_step()

    def milliseconds(steps):
        began = time.perf_counter()
        for _ in range(steps):
            step()
        device.synchronize()
        return 1e3 * (time.perf_counter() - began) / steps

    if config.cuda_graphs and (problems := engine.capture_graph(batch, size).problems):
        raise RuntimeError(problems)
    milliseconds(3)
    whole = milliseconds(2 * STEPS)
    kernels = kernel_milliseconds(step)
    return {"step": whole, "families": by_family(kernels), "kernels": dict(kernels.most_common())}


if __name__ == "__main__":
    print(json.dumps(profile_step(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
