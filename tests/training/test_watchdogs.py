import errno
from pathlib import Path

import pytest
import torch

from training.checkpoint.files import write_tensors
from training.errors import failure_of
from training.events import EventWriter
from training.metrics import MetricLogger, Step, StepMetrics


def warnings_for(capsys, node_seconds):
    logger = MetricLogger(EventWriter(None, prints=True), print_freq=10**6, system_metrics=dict)
    for number in range(1, 91):
        step = Step(number, number, 0.1, 0.9, 8, 8 * number, 1.0, 0.0, (0, 0, 0))
        logger.add(
            [StepMetrics(step, 1.0, 1, 1, False, 1.0, False, False, 0.0, node_seconds(number))], 0
        )
    return capsys.readouterr().out.splitlines()


def test_a_steadily_slow_node_is_named_once_and_a_hiccup_is_not(capsys):
    assert warnings_for(capsys, lambda step: [1, 1, 1.5, 1]) == [
        "Warning: node 2 is steadily slow, at 1.5 x the others"
    ]
    assert warnings_for(capsys, lambda step: [1, 9 if step % 5 == 0 else 1]) == []


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "--micro-batch"),
        (RuntimeError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"), "--micro-batch"),
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
        (RuntimeError("Error while creating shared memory segment /dev/shm/nccl-x"), "--shm-size"),
    ],
)
def test_running_out_of_something_has_its_own_fix_and_is_not_retried(error, fix):
    failure = failure_of(error, rank=3)
    assert (fix in failure.message, failure.non_retryable) == (True, True)


def test_a_write_that_fails_reaches_the_trainer_as_the_disks_own_error(tmp_path, monkeypatch):
    real = Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: real(Path("/dev/full"), mode))
    with pytest.raises(OSError, match="No space left"):
        write_tensors({"weights": torch.zeros(10**6)}, tmp_path / "last.pt")
