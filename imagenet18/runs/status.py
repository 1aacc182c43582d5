"""A run's status as plain data: what `status --json` prints."""

import math
import time
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.declarations import flag
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.attempts import why_not_restart
from imagenet18.formats.job import stop_margin
from imagenet18.formats.outputs import RESULTS_FOLDER
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import RESUMABLE, State
from imagenet18.json_output import quoted_fixes
from imagenet18.plan.options import Options
from imagenet18.providers.base import Cloud
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.settings import TrainConfig, target_of
from imagenet18.runs import registry
from imagenet18.runs.fetch import read_progress
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.runs.stop import release
from imagenet18.text import command, warn

_RESTART_WINDOW_SECONDS = 600  # in which a command on another computer might restart a run


def status_of(run: Run) -> dict[str, Any]:
    seen, progress = observe(run), read_progress(run)
    if seen.final and (run.handle.leftovers or not run.record.released):
        _clean_up(run)
    record, now, restarting = run.record, time.time(), run.is_being_restarted()
    hosts = {node.rank: node.host or None for node in record.nodes}
    step, epoch = progress.get("step", {}), progress.get("epoch", {})
    resumable = seen.state in RESUMABLE and record.has_workload and not restarting
    obstacle = _obstacle(run) if resumable else None
    metric, target = target_of(epoch)
    missed = seen.state == State.SUCCEEDED and target and epoch[f"best_{metric}"] < target
    script = record.options.get("script")
    return {
        "run": run.name,
        "name": record.options.get("name"),
        "id": record.id,
        "provider": record.provider,
        "region": run.handle.region,
        "state": seen.state,
        "reason": record.reason,
        "error": seen.error if seen.final else None,
        "fix": quoted_fixes(seen.error or "") or obstacle if seen.final else None,
        "attempt": record.attempt,
        "restarting": restarting,
        "continue_with": command("resume", run.name) if resumable and not obstacle else None,
        "dir": str(run.folder),
        "script": script,
        "results": str(run.folder / RESULTS_FOLDER if script else run.folder),
        "fetched": record.fetched,
        "output": run.handle.output,
        "released": record.released,
        "created": record.created,
        "seconds": record.seconds(now),
        "usd": record.usd(now),
        "hourly_usd": record.attempts[-1].hourly_usd,
        "deadline": record.attempts[-1].deadline,
        "kept_until": record.kept_until(now) if not restarting else None,
        "reusable": isinstance(run.provider, Cloud) and run.provider.can_reuse(run),
        "successor": run.handle.successor,
        "instance_type": record.attempts[-1].instance_type
        if record.attempts[-1].machines
        else None,
        "stages": record.attempts[-1].stages,
        "epochs": max(record.epochs, step.get("epochs", 0)),  # an extension adds some
        "extensions": step.get("extensions", 0),
        **{key: step.get(key) for key in ("epoch", "step", "steps", "images_per_second")},
        **{key: epoch.get(key) for key in ("top1", "top5", "best_top1", "best_top5", "val_images")},
        **{key: epoch.get(key) for key in ("target_top1", "target_top5")},
        "best_by": _best_by(record) if epoch else None,
        "full_imagenet": epoch.get("full_imagenet"),
        "missed_target": bool(missed),
        "sharpness": progress.get("sharpness", {}).get("sharpness"),
        "sharpness_converged": progress.get("sharpness", {}).get("sharpness_converged"),
        "nodes": [
            {"rank": rank, "host": hosts.get(rank), "state": state}
            for rank, state in enumerate(seen.node_states)
        ],
    }


def _obstacle(run: Run) -> str | None:
    """Says what must change first, if a plain `resume` is known to fail."""
    record, last = run.record, run.record.attempts[-1]
    if record.state == State.FAILED and why_not_restart(record.attempts):
        return "remove the cause first, since the same would happen again"
    limits = [name for name in ("max_cost", "max_hours") if record.options.get(name) is not None]
    allowed = (last.deadline or math.inf) - last.started
    if limits and (last.ended or 0) - last.started >= allowed - stop_margin(allowed):
        higher = " or ".join(map(flag, limits))
        return f"its limit is used up, so `{command('resume', run.name)}` needs a higher {higher}"
    return None


def _best_by(record: RunRecord) -> str | None:
    with ignoring(Error):  # a later release may have recorded flags that this one lacks
        return TrainConfig(**parse_flags(record.trainer_flags)[0]).metric
    return None


def remove_leftovers(like: Options) -> None:
    """Removes what this provider's earlier runs could not, since it was still in use."""
    for run in registry.all_runs()[0]:
        if run.handle.leftovers and run.record.provider == like.provider:
            _clean_up(run)


def _clean_up(run: Run) -> None:
    """Releases a run that nobody saw end, unless someone may be about to restart it."""
    with ignoring(Error, OSError), registry.claiming():  # `down` will say why, if it is needed
        run.reload()
        record = run.record
        long_over = (
            time.time() - (record.attempts[-1].ended or time.time()) > _RESTART_WINDOW_SECONDS
        )
        in_hand = locks.holder(run.follow_lock) or locks.holder(run.launch_lock)
        is_over = record.state == State.SUCCEEDED or long_over or run.handle.leftovers
        if record.final and is_over and not in_hand:
            release(run, warn, wait=False)
