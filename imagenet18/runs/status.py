"""A run's status as plain data: what `status --json` prints."""

import time
from contextlib import suppress
from typing import Any

from imagenet18.formats.events import Progress
from imagenet18.remote.node import UnreachableError
from imagenet18.runs.observe import observe, read_progress
from imagenet18.runs.run import Run


def status_of(run: Run) -> dict[str, Any]:
    seen, progress = observe(run), Progress()
    with suppress(UnreachableError):
        progress = read_progress(run)
    record = run.record
    hosts = {machine.rank: machine.host for machine in record.nodes}
    return {
        "run": run.name,
        "id": record.id,
        "provider": record.provider,
        "state": seen.state,
        "error": seen.error,
        "dir": str(run.folder),
        "created": record.created,
        "seconds": (record.ended or time.time()) - record.created,
        "epoch": progress.get("step", "epoch"),
        "epochs": record.epochs,
        "step": progress.get("step", "step"),
        "steps": progress.get("step", "steps"),
        "images_per_second": progress.get("step", "images_per_second"),
        "top1": progress.get("epoch", "top1"),
        "top5": progress.get("epoch", "top5"),
        "val_images": progress.get("epoch", "val_images"),
        "nodes": [
            {"rank": rank, "host": hosts.get(rank), "state": state}
            for rank, state in enumerate(seen.node_states)
        ],
    }
