"""Gathers what a plan needs from this computer. It reads files, and writes none."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.formats.record import Record
from imagenet18.paths import absolute, located
from imagenet18.plan.money import Spent
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Past, Plan, base_name, make_plan
from imagenet18.providers.base import Provider
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags
from imagenet18.recipe.estimate import Speed
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Schedule
from imagenet18.recipe.settings import parse_flags
from imagenet18.runs import registry

_PATH_OPTIONS = ("data", "hosts", "ssh_key", "known_hosts", "wheelhouse")
# Worked out afresh for each attempt; the trainer's other flags stay as they were at launch.
_PER_ATTEMPT_FLAGS = ("phases", "schedule", "spare", "auto_resume")
_PART_OF_THE_RUN = {
    *("phases", "schedule", "epochs", "arch", "blurpool", "seed", "logdir"),
    *("size", "optimizer", "ema"),
    *("resume", "start_epoch", "evaluate", "bench", "short_epoch", "synthetic_data"),
}


def anchored(options: Options) -> Options:
    """With paths that will mean the same to a later command, run from another folder."""
    paths: dict[str, Any] = {k: located(v) for k in _PATH_OPTIONS if (v := getattr(options, k))}
    return replace(options, **paths)


def changed_options(options: Options, record: Record, changes: dict[str, Any]) -> Options:
    """The next attempt's. An empty text takes back an option that was given before."""
    if "hosts" in changes and record.provider != "ssh":
        raise UsageError(f"--hosts is for --provider ssh, and {record.run} is on {record.provider}")
    fleet: dict[str, Any] = {
        "machines": None if "hosts" in changes else record.machines,
        "gpus_per_machine": None if "instance_type" in changes else record.gpus_per_machine,
    }
    given = {k: getattr(Options(), k) if v == "" else v for k, v in changes.items()}
    if hosts := given.get("hosts"):
        given["hosts"] = absolute(hosts)
    return replace(options, **(fleet | given))


def plan_launch(provider: Provider) -> Plan:
    options = provider.options
    flags = _flags(options.trainer_flags)
    if options.provider == "local":
        flags |= {key: absolute(flags[key]) for key in ("resume", "logdir") if key in flags}
    if flags.pop("synthetic_data", False) and options.data != "synthetic":
        raise UsageError("--synthetic-data is for the trainer alone", "give --data synthetic")

    named = None
    if options.schedule is not None or flags.keys() & {"schedule", "phases"}:
        named = schedule_from_flags(flags, options.schedule or "")
    fleet = provider.describe(named.machines if named else None, flags.get("device"))
    schedule = named or schedule_from_flags(flags, default_schedule(fleet.data, fleet.world))
    run = registry.unused_name(base_name(options.name, fleet.machines))
    return make_plan(run, options, fleet, schedule, flags, Past(speeds=_own_speeds()))


def plan_resume(
    provider: Provider, record: Record, new_flags: list[str], keep_deadline: bool
) -> Plan:
    """From the record alone: the schedule's file may have changed, or be on another computer."""
    flags = {k: v for k, v in _flags(record.trainer_flags).items() if k not in _PER_ATTEMPT_FLAGS}
    changed = _flags(new_flags)
    if fixed := sorted(changed.keys() & _PART_OF_THE_RUN):
        flag = fixed[0].replace("_", "-")
        raise UsageError(f"--{flag} would make this another run", "launch a new one for that")
    if "precision" in changed:
        flags.pop("loss_scale", None)
    if "extra_epochs" in changed:
        changed["extra_epochs"] += flags.get("extra_epochs", 0)
    flags |= changed
    now = time.time()
    deadline = record.attempts[-1].deadline
    past = Past(
        run_id=record.id,
        attempts=record.attempt,
        epoch=record.progress.get("step", {}).get("epoch", 0),
        spent=Spent(
            usd=record.usd(now) or 0,
            seconds=sum(attempt.paid_seconds(now) for attempt in record.attempts),
            seconds_left=deadline - now if keep_deadline and deadline else None,
        ),
        speeds=_own_speeds(),
    )
    fleet = provider.describe(record.machines, flags.get("device"))
    return make_plan(record.run, provider.options, fleet, _recorded_schedule(record), flags, past)


def _flags(argv: Sequence[str]) -> dict[str, Any]:
    flags, words = parse_flags(argv)
    if words:
        fix = "give the data as --data, and trainer flags after --"
        raise UsageError(f"unexpected argument {words[0]!r}", fix)
    return flags


def _recorded_schedule(record: Record) -> Schedule:
    """One that names no fleet was tuned for the one it began on, and keeps that global batch."""
    fleet = {"machines": record.machines, "gpus_per_machine": record.gpus_per_machine}
    written = record.schedule if "machines" in record.schedule else record.schedule | fleet
    return parse_schedule(json.dumps(written), record.schedule_name)


def _own_speeds() -> dict[str, tuple[Speed, ...]]:
    """The newest first, since the first of equals is believed."""
    speeds: dict[str, tuple[Speed, ...]] = {}
    for run in reversed(registry.all_runs()[0]):
        measured = tuple(Speed(**known_fields(Speed, speed)) for speed in run.record.speeds)
        speeds[run.record.hardware] = speeds.get(run.record.hardware, ()) + measured
    return speeds
