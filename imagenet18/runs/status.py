"""A run's status as plain data: what `status --json` prints."""

import shlex
import time
from contextlib import suppress
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.runs import registry
from imagenet18.runs.observe import observe
from imagenet18.runs.progress import read_progress
from imagenet18.runs.run import Run

_RESTART_WINDOW_SECONDS = 600  # in which a command on another computer might


def status_of(run: Run) -> dict[str, Any]:
    seen = observe(run)
    progress = read_progress(run)
    if seen.final and not run.record.released:
        _tidy(run)
    record, now = run.record, time.time()
    hosts = {machine.rank: machine.host for machine in record.nodes}
    attempt = record.attempts[-1]
    name = shlex.quote(run.name)
    restarting = run.is_being_restarted()
    resumable = seen.state in ("stopped", "failed", "lost") and record.schedule and not restarting
    best_top5, target = (progress.get("epoch", key) for key in ("best_top5", "target_top5"))
    return {
        "run": run.name,
        "id": record.id,
        "provider": record.provider,
        "region": record.cloud.get("region"),
        "state": seen.state,
        "error": seen.error,
        "attempt": record.attempt,
        "restarting": restarting,
        "continue_with": f"imagenet18 resume {name}" if resumable else None,
        "dir": str(run.folder),
        "fetched": record.fetched,
        "output": record.cloud.get("output"),
        "released": record.released,
        "created": record.created,
        "seconds": record.seconds(now),
        "usd": record.usd(now),
        "hourly_usd": attempt.hourly_usd,
        "deadline": attempt.deadline,
        "epoch": progress.get("step", "epoch"),
        "epochs": record.epochs,
        "step": progress.get("step", "step"),
        "steps": progress.get("step", "steps"),
        "images_per_second": progress.get("step", "images_per_second"),
        "top1": progress.get("epoch", "top1"),
        "top5": progress.get("epoch", "top5"),
        "best_top1": progress.get("epoch", "best_top1"),
        "best_top5": best_top5,
        "target_top5": target,
        "missed_target": bool(seen.state == "succeeded" and target and best_top5 < target),
        "val_images": progress.get("epoch", "val_images"),
        "nodes": [
            {"rank": rank, "host": hosts.get(rank), "state": state}
            for rank, state in enumerate(seen.node_states)
        ],
    }


def _tidy(run: Run) -> None:
    """Clears up after a run that nobody saw end, unless someone may be about to restart it."""
    with registry.claiming(), suppress(Error):  # `down` will say why, if it is ever needed
        run.reload()
        record = run.record
        ended = record.attempts[-1].ended or time.time()
        long_over = time.time() - ended > _RESTART_WINDOW_SECONDS
        in_hand = locks.holder(run.follow_lock) or locks.holder(run.launch_lock)
        if not in_hand and (record.state == "succeeded" or (record.final and long_over)):
            run.provider.tidy(run)
