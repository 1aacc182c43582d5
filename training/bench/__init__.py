"""Measurements that run on a fleet in place of training. Each writes events, as training does."""

from training.bench.network import bench_network
from training.bench.step import bench_step
from training.data.source import Dataset
from training.request import Request
from training.trainer import Reason, Trainer


def bench(trainer: Trainer, request: Request, dataset: Dataset) -> Reason:
    if trainer.settings.bench == "step":
        finished = bench_step(trainer, request.epochs, dataset)
    else:
        finished = bench_network(trainer)
    reason: Reason = "completed" if finished else "stopped"
    trainer.journal.record("end", reason=reason, elapsed=trainer.elapsed)
    return reason
