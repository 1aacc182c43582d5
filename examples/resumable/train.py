"""A small DDP script that saves on SIGTERM, and resumes from its own checkpoint.

imagenet18 launch --provider local --machines 2 --code examples/resumable --script train.py
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=100)
args = parser.parse_args()

signals = []  # a threading.Event could deadlock, if a second signal came during the first
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
true_weights = torch.randn(16, 1)
model = torch.nn.Linear(16, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

# Every node finds here what any node wrote in an earlier attempt.
checkpoint, step = Path(os.environ["IMAGENET18_RESULTS"], "checkpoint.pt"), 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
    print(f"Resuming after step {step}")

ddp = torch.nn.parallel.DistributedDataParallel(model)
stopping = torch.zeros(1, device=device)
while step < args.steps and not stopping:
    step += 1
    torch.manual_seed(step * dist.get_world_size() + rank)
    inputs = torch.randn(64, 16)
    loss = (ddp(inputs.to(device)) - (inputs @ true_weights).to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    # The signal reaches each rank at its own time, so they agree on the last step.
    dist.all_reduce(stopping.fill_(bool(signals)))
    if rank == 0 and (stopping or step % args.save_every == 0 or step == args.steps):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").replace(checkpoint)  # so that it is never seen half-written
        print(f"step {step}: loss {loss.item():.3g}")

dist.destroy_process_group()
