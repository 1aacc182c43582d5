"""How soon is a dead rank reported, how soon does training go on, and what does a checkpoint stall?

python -m benchmarks.fault_costs
"""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from imagenet18.recipe.settings import TrainConfig
from tests.support.cli import Cli, read_events, wait_for

# Epochs of two steps, so that there are many checkpoints of a full-size ResNet-50 to time.
SCHEDULE = """
trainer: {arch: resnet50, print_freq: 1, val_every: 1000}
phases: [{ep: 0, sz: 16, bs: 640}, {ep: [0, 1000], lr: 0.001}]
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cli = Cli(Path(folder))
        (cli.folder / "s.yaml").write_text(SCHEDULE)
        command = cli.spawn(
            "launch", "--provider", "local", "--machines", 2, "--schedule", "s.yaml"
        )
        results = cli.node_folder("imagenet-2", 0) / "results"
        try:
            wait_for(lambda: len(read_events(results, "unvalidated")) > 5, 600, pause=0.5)
            epochs = read_events(results, "unvalidated")[1:]
            stall = statistics.median(epoch["checkpoint_seconds"] for epoch in epochs)
            every = TrainConfig().checkpoint_every
            print(f"a checkpoint stalls for {stall:.3f} s: {stall / every:.3%} of {every:.0f} s")

            os.kill(cli.pid("imagenet-2", 1, "workers/1.lock"), signal.SIGKILL)
            killed = time.time()
            next(line for line in command.stdout if line.startswith("rank 1"))
            print(f"a dead rank is reported after {time.time() - killed:.1f} s")
            wait_for(lambda: len(read_events(results, "start")) == 2)
            print(
                f"training goes on after {read_events(results, 'start')[1]['time'] - killed:.1f} s"
            )
        finally:
            cli.end_leftovers()
            command.wait()
