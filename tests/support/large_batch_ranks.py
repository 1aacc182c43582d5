"""Runs K-FAC, Adasum, the overlapped step and sharpness on several ranks, and prints the results.

The ranks are forked from this process, since importing torch takes longer than their work.
"""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from imagenet18.recipe.settings import TrainConfig
from tests.support.engines import (
    ReplayingDevice,
    adasum,
    batch,
    flat_state,
    flat_weights,
    small_engine,
    small_model,
    take_step,
)
from training.distributed.adasum import AdasumReducer
from training.distributed.world import World
from training.engine.engine import Engine
from training.optimizers import kfac
from training.sharpness import measure_sharpness

FORK = multiprocessing.get_context("fork")


def largest_difference(world, first, second):
    return world.all_gather((first - second).abs().max()).max().item()


def adasum_of_layers(world):
    """One bucket has three layers, in which machines are orthogonal, parallel and random."""

    def layers(machine):
        random = torch.randn(23, generator=torch.Generator().manual_seed(machine))
        orthogonal = (1 + machine) * torch.eye(5)[machine]
        return [orthogonal, (1 + machine) * torch.tensor([1.0, -2, 3]), random]

    # A machine's ranks differ, by amounts that cancel in their mean.
    mine = torch.cat(layers(world.node)) + world.local_rank - (world.local_size - 1) / 2
    found = {}
    for compress in ("none", "bf16"):
        result = AdasumReducer(world, compress).reduce(mine.clone(), 0, [5, 3, 23]).wait()
        expected = adasum([layers(machine)[2] for machine in range(world.machines)])
        found[compress] = {
            "orthogonal": result[:5].tolist(),
            "parallel": result[5:8].tolist(),
            "error": largest_difference(world, result[8:], expected),
            "identical": bool((world.all_gather(result) == result).all()),
        }
    return found


def adasum_step(world, frozen):
    """Returns the error in one step of two passes, as a share of the step."""
    head = ("11.weight", "11.bias")
    config = TrainConfig(precision="fp32", reduce="adasum", weight_decay=0)
    engine = Engine(small_model(), config, world, 9, head)
    engine.begin_training(frozen)
    before = flat_weights(engine)
    take_step(engine, *batch(world.rank), lr=1, passes=2)

    def gradients(rank):
        model, (images, labels) = small_model().train(not frozen), batch(rank)
        for part in (slice(4), slice(4, 8)):
            (cross_entropy(model(images[part]), labels[part]) / 2).backward()
        return [p.grad * (name in head or not frozen) for name, p in model.named_parameters()]

    steps = []
    for layer in zip(*map(gradients, range(world.size)), strict=True):
        machines = torch.stack(layer).reshape(world.machines, world.local_size, -1).mean(1)
        steps.append(adasum(list(machines)))
    step = torch.cat(steps)
    return largest_difference(world, before - step, flat_weights(engine)) / step.abs().max().item()


def adasum_overflow(world):
    """Only the last rank overflows. Returns how many ranks skip that step, and the next."""
    engine, skipped = small_engine(world, precision="fp16", reduce="adasum"), []
    for weight in (1e30 if world.rank == world.size - 1 else 1, 1):
        engine.begin_step(0.01)
        engine.forward_backward(*batch(world.rank), weight, reduce=True)
        skipped.append(int(world.all_reduce(engine.end_step()[0])))
    return [*skipped, world.all(engine.is_finite())]


def kfac_shared(world):
    """Compares with one rank that has all of the images. Batch norm would see other batches."""
    everything = [torch.cat(parts) for parts in zip(*map(batch, range(world.size)), strict=True)]
    shared, alone = (
        small_engine(w, optimizer="kfac", kfac_every=4) for w in (world, World(world.device))
    )
    before = flat_weights(alone)
    for engine in (shared, alone):
        engine.model.eval()
    with (
        patch.object(kfac, "_eigh", wraps=kfac._eigh) as decompositions,
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as messages,
    ):
        for _ in range(6):
            take_step(shared, *batch(world.rank), 0.05, passes=2)
    for _ in range(6):
        take_step(alone, *everything, 0.05)
    weights = flat_weights(shared)
    return {
        "error": largest_difference(world, weights, flat_weights(alone)),
        "moved": largest_difference(world, weights, before),
        "identical": bool((world.all_gather(weights) == weights).all()),
        "decompositions": world.all_gather(torch.tensor(decompositions.call_count)).tolist(),
        "messages": [len(call.args[0]) for call in messages.call_args_list],
    }


def overlapped(world, **settings):
    """The model fills several buckets. It is frozen for one step, and then checks a graph."""

    def trained(overlap_step):
        model = small_model()
        model.extend([nn.Linear(5, 600), nn.Linear(600, 600), nn.Linear(600, 5)])
        config = TrainConfig(precision="fp32", overlap_step=overlap_step, ema=0.5, **settings)
        engine = Engine(model, config, world, 9, ("14.weight", "14.bias"), backbone_lr_share=0.5)
        for number in range(4):
            engine.begin_training(frozen=number == 0)
            if number == 2:
                engine.capture_graph(4, 9)
            before = flat_weights(engine)
            engine.begin_step(0.001 * (1 + number), 0.9 - 0.1 * number)
            for last in (False, True):
                images, labels = batch(10 * world.rank + 2 * number + last)
                engine.forward_backward(images, labels, 0.5, last)
            early = not torch.equal(before, flat_weights(engine))
            engine.end_step()
        return torch.cat([t.flatten() for t in flat_state(engine).values()]), early

    with patch("training.engine.graphs._time", lambda action, _: action() or 1):
        (ours, early), (plain, plain_early) = trained(True), trained(False)
    return [largest_difference(world, ours, plain), early, plain_early]


def sharpness_shared(world):
    """The first two ranks have unequal shares, and the third has none."""
    pixels = np.random.default_rng(0).integers(256, size=(7, 9, 9, 3), dtype="u1")
    sample = [(pixels[:5], np.arange(5)), (pixels[5:], np.arange(2))]
    model, config = small_model(), TrainConfig()
    mine = sample[world.rank : world.rank + 1]
    return [
        measure_sharpness(model, part, config, w)
        for part, w in ((mine, world), (sample, World(world.device)))
    ]


def check(world):
    found = {"adasum": adasum_of_layers(world)}
    if world.size in (3, 6):
        found["adasum step"] = [adasum_step(world, frozen) for frozen in (False, True)]
        found["adasum overflow"] = adasum_overflow(world)
    if world.size == 3:
        found["kfac"] = kfac_shared(world)
        found["sharpness"] = sharpness_shared(world)
        variants = [{"optimizer": name} for name in ("sgd", "adamw", "rmsprop")]
        variants += [{"compress": "bf16", "striped": True, "nesterov": True}, {"reduce": "adasum"}]
        found["overlapped"] = [overlapped(world, **settings) for settings in variants]
    return found


def one_rank(rank, machines, gpus, folder):
    place = {"RANK": rank, "WORLD_SIZE": machines * gpus, "LOCAL_WORLD_SIZE": gpus}
    os.environ |= {name: str(value) for name, value in place.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
    world = World.join(ReplayingDevice(), None, f"file://{folder}/meet")
    found = check(world)
    if rank == 0:
        Path(folder, "found.json").write_text(json.dumps(found))
    world.leave()


def on_fleet(machines, gpus):
    with tempfile.TemporaryDirectory() as folder:
        places = [(rank, machines, gpus, folder) for rank in range(machines * gpus)]
        ranks = [FORK.Process(target=one_rank, args=place) for place in places]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return json.loads(Path(folder, "found.json").read_text())


if __name__ == "__main__":
    print(json.dumps({f"{m}x{g}": on_fleet(m, g) for m, g in [(2, 1), (3, 1), (4, 1), (3, 2)]}))
