"""Measurements that run on a fleet in place of training. Each writes events, as training does."""

from training.args import TrainArgs
from training.bench.network import bench_network
from training.bench.step import bench_step
from training.data.source import Dataset
from training.run import Reason
from training.trainer import Trainer


def bench(trainer: Trainer, args: TrainArgs, dataset: Dataset) -> Reason:
    if trainer.config.bench == "step":
        finished = bench_step(trainer, args.epochs, dataset)
    else:
        finished = bench_network(trainer)
    reason: Reason = "completed" if finished else "stopped"
    trainer.events.record("end", reason=reason, elapsed=trainer.elapsed)
    return reason
