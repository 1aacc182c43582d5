"""Trains several models at once on the same batches, and prints their scores as JSON.

    python -m benchmarks.side_by_side DATA '[["--arch", "resnet50"], ["--lr", "0.1"]]' [FLAGS]

Each list holds one model's own trainer flags, which must leave the batches as they are. Small
images cannot fill a GPU, so each model has a stream of its own.
"""

import json
import sys
from contextlib import closing, nullcontext
from itertools import islice

import torch

from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.settings import combine
from training.args import make_args
from training.data.datasets import open_for_training
from training.data.sampler import keep_decoded, load_batches, plan_epochs
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.models import build_model
from training.optimizers import is_graphed
from training.validation import validate


class Contender:
    def __init__(self, args, classes):
        self.epochs = args.epochs
        self.world = World(choose_device(None, 0))
        on_gpu = self.world.device.is_gpu
        self.config = config = combine(args.schedule.trainer, args.flags, on_gpu=on_gpu)
        self.stream = torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext()
        self.world.device.autotune = lambda enabled: None  # the search would outlast the training
        torch.manual_seed(config.seed)
        with self.stream:
            model = build_model(config.arch, classes, config.init_bn0, config.blurpool)
            self.engine = Engine(model, config, self.world)

    def open_phase(self, epoch):
        if is_graphed(self.config, self.world):
            with self.stream:
                problems = self.engine.capture_graph(*epoch.pass_shape).problems
            if problems:
                print(f"{self.config.arch}: {problems}", file=sys.stderr)

    def step(self, epoch_number, step, steps, batch):
        epoch, device = self.epochs[epoch_number], self.world.device
        spec, pixels, labels = batch
        with self.stream:
            momentum = epoch.momentum(step, steps, self.config.momentum)
            self.engine.begin_step(epoch.lr(step, steps), momentum)
            inputs = device.images(pixels), device.upload(labels)
            self.engine.forward_backward(*inputs, 1, True, spec.ragged, spec.pass_seed)
            self.engine.end_step()

    def scores(self, batches):
        with self.stream:
            model, config = self.engine.eval_model, self.config
            found = validate(model, batches, self.world, config.precision, config.val_flip)
        return {"top1": found.top1, "top5": found.top5}


def side_by_side(data, own_flags, common):
    everyone = [make_args(data, parse_flags([*common, *own])[0], 1) for own in own_flags]
    epochs = everyone[0].epochs
    dataset = open_for_training(data, epochs)
    contenders = [Contender(args, len(dataset.classes)) for args in everyone]
    config, world = contenders[0].config, contenders[0].world
    keep_decoded(dataset, epochs, "on", world)
    plans = plan_epochs(epochs, 0, dataset, config, world)
    with closing(load_batches(plans, dataset, config, world)) as batches:
        for plan in plans:
            for contender in contenders if plan.opens_phase else []:
                contender.open_phase(plan.epoch)
            steps = len(plan.starts)
            for step, batch in enumerate(islice(batches, steps), 1):
                for contender in contenders:
                    contender.step(plan.epoch.number, step, steps, batch)
            mine = islice(batches, len(plan.validation or []))
            validation = [(spec, pixels.copy(), labels) for spec, pixels, labels in mine]
    return [contender.scores(validation) for contender in contenders]


if __name__ == "__main__":
    print(json.dumps(side_by_side(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:])))
