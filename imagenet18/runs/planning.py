"""Gathers what a plan needs from this computer. It reads files, and writes none."""

import json
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.declarations import OnResume, check_option, flag
from imagenet18.errors import UsageError
from imagenet18.formats.job import INITIAL_WEIGHTS
from imagenet18.formats.record import RunRecord, Speed
from imagenet18.paths import absolute
from imagenet18.plan.budget import Spent
from imagenet18.plan.fleet import DataSize, Fleet, Spec
from imagenet18.plan.forecast import Measured, read_history
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Past, Plan, make_plan
from imagenet18.plan.script import script_workload
from imagenet18.plan.script_options import check_for_secrets, read_secrets
from imagenet18.plan.training import Training, plan_training, trainer_workload
from imagenet18.plan.workload import Code, InitialWeights, Workload
from imagenet18.providers import RENTING, get_provider
from imagenet18.providers.base import Provider
from imagenet18.providers.survey import local_size
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags, with_weights
from imagenet18.recipe.flags import flag_names, parse_flags
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Schedule
from imagenet18.recipe.settings import SETTINGS
from imagenet18.runs import registry
from imagenet18.runs.code import launched_code
from imagenet18.runs.initial_weights import Pretrained, resume_file_to_send
from imagenet18.runs.run import Run

# The launcher chooses these for each attempt. The trainer's other flags stay as they were.
PER_ATTEMPT_FLAGS = ("phases", "schedule", "spare", "auto_resume")


class Planner:
    """Plans a new run, again each time that more is known of its fleet or its data."""

    def __init__(self, options: Options) -> None:
        self._past = _past_runs()
        self._code: Code | None = None
        self._script = options.script
        secrets = read_secrets(options.secret)
        _check_command(options, [], secrets)
        if options.code or options.script:
            from imagenet18.plan.code import pack_code

            self._code, self._script = pack_code(options, secrets)
        flags = {} if self._script else _parse_new(options)
        self._pretrained = Pretrained(flags, options, self._code) if "pretrained" in flags else None

    def plan(self, provider: Provider, resolved: Any = None, size: DataSize | None = None) -> Plan:
        """`resolved` is what the checks found, and `size` that of data that is not here."""
        options = provider.options.changed(script=self._script)
        flags = {} if self._script else self._flags(options)
        schedule = None if self._script else self._schedule(options, flags)
        machines = (schedule.machines if schedule else None) or (
            1 if "pretrained" in flags else None
        )
        spec = Spec(machines, flags.get("device"), resolved, self._past.earlier)
        fleet = provider.plan(spec)
        run = self._name(f"{options.name}-{fleet.machines}")
        if self._script:
            workload = script_workload(self._script, options, fleet, self._code)
            return make_plan(run, options, fleet, workload, None, self._past)
        if not fleet.data_cache:  # the nodes see this computer's files, but from other folders
            flags |= {key: absolute(flags[key]) for key in ("resume", "logdir") if key in flags}
        data = options.data or fleet.default_data
        schedule = schedule or schedule_from_flags(
            flags, default_schedule(data, fleet.world, flags)
        )
        flags, weights = self._initial_weights(options, flags, schedule, fleet)

        def plan_on(fleet: Fleet) -> tuple[Training, Workload]:
            resuming, extended = self._past.attempts > 0, self._past.extensions
            training = plan_training(run, options, fleet, schedule, flags, resuming, extended)
            return training, trainer_workload(training, options, fleet, self._code, weights)

        training, workload = plan_on(fleet)
        if size := size or (workload.data and local_size(options, fleet, workload.data)):
            fleet = replace(provider.plan(replace(spec, data_size=size)), data_size=size)
            training, workload = plan_on(fleet)
        return make_plan(run, options, fleet, workload, training, self._past)

    def add_speeds(self, key: str, speeds: tuple[Speed, ...]) -> None:
        """Has later plans use these speeds for the hardware of that key."""
        measured = self._past.history.get(key, Measured())._replace(speeds=speeds)
        self._past = replace(self._past, history=self._past.history | {key: measured})

    def _initial_weights(
        self, options: Options, flags: dict[str, Any], schedule: Schedule, fleet: Fleet
    ) -> tuple[dict[str, Any], InitialWeights | None]:
        """Returns the file that node 0 needs from here, and the flags as it must get them."""
        if self._pretrained:
            flags = with_weights(
                ({"lr": options.lr} if options.lr else {}) | flags, self._pretrained.about, schedule
            )
            if "resume" not in flags:
                return flags | {"pretrained": INITIAL_WEIGHTS}, self._pretrained.weights
        if fleet.data_cache and (path := Path(absolute(flags.get("resume", ".")))).is_file():
            return flags | {"resume": INITIAL_WEIGHTS}, resume_file_to_send(path)
        return flags, None

    def _name(self, base: str) -> str:
        return registry.unused_name(base)

    def _flags(self, options: Options) -> dict[str, Any]:
        flags = _parse(options.trainer_flags)
        if flags.pop("synthetic_data", False) and options.data != "synthetic":
            raise UsageError("--synthetic-data is for the trainer alone", "give --data synthetic")
        return flags

    def _schedule(self, options: Options, flags: dict[str, Any]) -> Schedule | None:
        named = options.schedule is not None or flags.keys() & {"schedule", "phases"}
        return schedule_from_flags(flags, options.schedule or "") if named else None


class ResumePlanner(Planner):
    """Plans a next attempt from the record alone, since the launch's files may have changed."""

    def __init__(
        self, run: Run, options: Options, new_flags: Sequence[str], keep_deadline: bool
    ) -> None:
        self._record, self._new_flags = run.record, new_flags
        record, now = run.record, time.time()
        spent = Spent(
            usd=record.usd(now) or 0,
            seconds=sum(attempt.paid_seconds(now) for attempt in record.attempts),
        )
        limited = [attempt for attempt in record.attempts if attempt.deadline]
        if keep_deadline and limited:
            last = limited[-1]
            left = (last.deadline or 0) - last.started - last.paid_seconds(now)
            spent = replace(spent, seconds_left=left, hourly_usd=last.hourly_usd)
        step = record.progress.get("step")
        done = step["epoch"] + step["step"] / step["steps"] if step else 0
        self._past = replace(
            _past_runs(),
            run_id=record.id,
            attempts=record.attempt,
            epochs_done=done,
            extensions=step.get("extensions", 0) if step else 0,
            spent=spent,
        )
        self._code, self._script = launched_code(run), run.options.script
        self._weights = InitialWeights(run.folder / INITIAL_WEIGHTS, "as it was launched")
        _check_command(options, new_flags, read_secrets(options.secret))

    def _initial_weights(
        self, options: Options, flags: dict[str, Any], schedule: Schedule, fleet: Fleet
    ) -> tuple[dict[str, Any], InitialWeights | None]:
        was_sent = INITIAL_WEIGHTS in (flags.get("pretrained"), flags.get("resume"))
        return flags, self._weights if was_sent else None

    def _name(self, base: str) -> str:
        return self._record.run

    def _flags(self, options: Options) -> dict[str, Any]:
        before, changed = _parse(self._record.trainer_flags), _parse(self._new_flags)
        if fixed := [name for name in changed if SETTINGS[name].on_resume == OnResume.FIXED]:
            raise UsageError(f"{flag(fixed[0])} would make this another run", "launch a new one")
        if changed.keys() & {"target_top1", "target_top5"}:
            before = {key: value for key, value in before.items() if not key.startswith("target_")}
        if "precision" in changed:
            before.pop("loss_scale", None)
        if "extra_epochs" in changed:
            changed["extra_epochs"] += before.get("extra_epochs", 0)
        return {
            key: value for key, value in before.items() if key not in PER_ATTEMPT_FLAGS
        } | changed

    def _schedule(self, options: Options, flags: dict[str, Any]) -> Schedule:
        """Reads the recorded schedule. One that names no fleet keeps the launch's global batch."""
        record = self._record
        fleet = {"machines": record.machines, "gpus_per_machine": record.gpus_per_machine}
        written = record.schedule if "machines" in record.schedule else record.schedule | fleet
        return parse_schedule(json.dumps(written), record.schedule_name)


def changed_options(options: Options, record: RunRecord, changes: dict[str, Any]) -> Options:
    """Returns the next attempt's options. An empty text takes back one that was given before."""
    declared = options.declarations()
    _check_stored(options, record, skip=changes)
    fleet: dict[str, Any] = {"machines": record.machines}
    if len(get_provider(options).choices()) == 1:  # or else the next machines may have other GPUs
        fleet["gpus_per_machine"] = record.gpus_per_machine
    fleet |= {
        reset: None for name in changes if name in declared and (reset := declared[name].resets)
    }
    return options.changed(**fleet | {name: None if v == "" else v for name, v in changes.items()})


def _check_stored(options: Options, record: RunRecord, skip: Collection[str]) -> None:
    """Refuses a stored option that is no longer valid, since the run would go on without it."""
    for name, declared in options.declarations().items():
        is_unused = declared.rented and record.provider not in RENTING
        if name in skip or is_unused or record.options.get(name) is None:
            continue
        try:
            check_option(name, declared, record.options[name])
        except UsageError as error:
            fix = f"give it again, or correct it in the run's run.json: {error.fix}"
            raise UsageError(f"as {record.run} was launched, {error.problem}", fix) from None


def _check_command(options: Options, new_flags: Sequence[str], secrets: dict[str, str]) -> None:
    words = [*options.trainer_flags, *new_flags, *options.env, *options.pip, options.name]
    check_for_secrets(os.fsencode("\0".join(words)), "the command", secrets)


def _parse_new(options: Options) -> dict[str, Any]:
    ours = {*map(flag, options.values()), "--dry-run", "--detach", "--yes", "--json"}
    for name in (word.partition("=")[0] for word in options.trainer_flags):
        if name in ours and name not in flag_names():
            raise UsageError(f"{name} is an option, not a trainer flag", "put it before `--`")
    return _parse(options.trainer_flags)


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    flags, words = parse_flags(argv)
    if words:
        fix = "give the data as --data, and trainer flags after --"
        raise UsageError(f"unexpected argument {words[0]!r}", fix)
    return flags


def _past_runs() -> Past:
    records = [run.record for run in registry.all_runs()[0]]
    attempts = tuple(attempt for record in records for attempt in record.attempts)
    return Past(read_history(records), attempts)
