"""Gathers the facts that a plan needs from this computer, each once, and then plans."""

import json
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.declarations import OnResume, check_option, flag
from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import INITIAL_WEIGHTS
from imagenet18.formats.record import RunRecord, Speed
from imagenet18.paths import absolute
from imagenet18.plan.budget import Spent
from imagenet18.plan.fleet import DataSize, Fleet, Spec
from imagenet18.plan.forecast import GENERATED_SIZES, Measured, read_history
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Past, Plan, make_plan
from imagenet18.plan.script_options import check_for_secrets, read_secrets
from imagenet18.plan.training import choose_settings, plan_training, trainer_workload
from imagenet18.plan.workload import (
    DATA_PLACEHOLDER,
    Code,
    Data,
    InitialWeights,
    Survey,
    place_data,
    script_workload,
)
from imagenet18.providers import RENTING, get_provider
from imagenet18.providers.base import Provider
from imagenet18.providers.survey import local_source, packing_arguments, read_manifest
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags, with_weights
from imagenet18.recipe.epochs import reshaped
from imagenet18.recipe.flags import flag_names, parse_flags
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Schedule
from imagenet18.recipe.settings import SETTINGS
from imagenet18.runs import registry
from imagenet18.runs.models import Pretrained, launched_code, resume_file_to_send
from imagenet18.runs.run import Run
from imagenet18.training_tools import call_tool

# The launcher chooses these for each attempt. The trainer's other flags stay as they were.
PER_ATTEMPT_FLAGS = ("phases", "schedule", "spare", "auto_resume")


class Planner:
    """Holds the facts of a new run, and plans it on any provider's fleet."""

    def __init__(self, options: Options) -> None:
        self._past = _past_runs()
        self._surveys: dict[str, Survey] = {}
        self._code: Code | None = None
        self._script = options.script
        secrets = read_secrets(options.secret)
        _check_command(options, [], secrets)
        if options.code or options.script:
            from imagenet18.plan.code import pack_code

            self._code, self._script = pack_code(options, secrets)
        flags = {} if self._script else _parse_new(options)
        self._pretrained = Pretrained(flags, options, self._code) if "pretrained" in flags else None
        self._resume_file: InitialWeights | None = None

    def plan(
        self,
        provider: Provider,
        resolved: Any = None,
        measure: Callable[[], DataSize | None] = lambda: None,
    ) -> Plan:
        """`resolved` is what the provider's checks found. `measure` sizes data that is not here."""
        options, past = provider.options.changed(script=self._script), self._past
        flags = {} if self._script else self._flags(options)
        schedule = None if self._script else self._schedule(options, flags)
        machines = schedule.machines if schedule else None
        if "pretrained" in flags:
            machines = machines or 1
        spec = Spec(machines, flags.get("device"), resolved, past.earlier)
        fleet = provider.plan(spec)
        run = self._name(f"{options.name}-{fleet.machines}")
        if self._script:
            workload = script_workload(self._script, options, fleet, self._code)
            return make_plan(run, options, fleet, workload, None, past)

        if not fleet.data_cache:  # the nodes see this computer's files, but from other folders
            flags |= {key: absolute(flags[key]) for key in ("resume", "logdir") if key in flags}
        usual = default_schedule(options.data or fleet.default_data, fleet.world, flags)
        schedule = schedule or schedule_from_flags(flags, usual)
        flags, weights = self._initial_weights(options, flags, schedule, fleet)
        settings = choose_settings(run, options, fleet, schedule, flags, past.attempts > 0)

        data = place_data(options, fleet) or Data(DATA_PLACEHOLDER)
        data = data._replace(variants=reshaped(schedule, settings, past.extensions).variants)
        data = data._replace(survey=self._survey(options, fleet, data))
        size = self._size_here(options, fleet, data) or fleet.data_size or measure()
        if size:
            fleet = replace(provider.plan(replace(spec, data_size=size)), data_size=size)

        training = plan_training(fleet, schedule, settings, flags, past.extensions)
        workload = trainer_workload(training, data, fleet, self._code, weights)
        return make_plan(run, options, fleet, workload, training, past)

    def add_speeds(self, key: str, speeds: tuple[Speed, ...]) -> None:
        """Has later plans use these speeds for the hardware of that key."""
        measured = self._past.history.get(key, Measured())._replace(speeds=speeds)
        self._past = replace(self._past, history=self._past.history | {key: measured})

    def _initial_weights(
        self, options: Options, flags: dict[str, Any], schedule: Schedule, fleet: Fleet
    ) -> tuple[dict[str, Any], InitialWeights | None]:
        """Returns the file that node 0 needs from here, and the flags as it must get them."""
        if self._pretrained:
            given = {"lr": options.lr} | flags if options.lr else flags
            flags = with_weights(given, self._pretrained.about, schedule)
            if "resume" not in flags:
                return flags | {"pretrained": INITIAL_WEIGHTS}, self._pretrained.weights
        path = Path(absolute(flags.get("resume", ".")))
        if not (fleet.data_cache and path.is_file()):
            return flags, None
        self._resume_file = self._resume_file or resume_file_to_send(path)
        return flags | {"resume": INITIAL_WEIGHTS}, self._resume_file

    def _survey(self, options: Options, fleet: Fleet, data: Data) -> Survey | None:
        """Lists a dataset on this computer, which takes a while if it is large."""
        source = local_source(fleet, data)
        if not source:
            return None
        arguments = packing_arguments(options, source, data)
        arguments["copied"] = bool(fleet.data_cache)
        key = json.dumps(arguments)
        # The trainer reads resized copies in place, and their full-size folder may be incomplete.
        has_copies = not (fleet.data_cache or options.reading()) and Path(f"{source}-sz").is_dir()
        try:
            if manifest := read_manifest(source):
                size = DataSize.of_pack(manifest)
                return Survey("a pack", size.train_images, size.classes, size.val_images)
            if key not in self._surveys and not has_copies:
                self._surveys[key] = Survey(**call_tool("survey", **arguments))
        except Error as error:
            self._surveys[key] = Survey("", 0, refusal=error)
        return self._surveys.get(key)

    def _size_here(self, options: Options, fleet: Fleet, data: Data) -> DataSize | None:
        """Counts the images of data on this computer. The checks report any that cannot be read."""
        if data.path in GENERATED_SIZES:
            return GENERATED_SIZES[data.path]
        resized = data.path + (data.variants[0] if data.variants else "")
        if not fleet.data_cache and Path(resized).is_dir():
            data = data._replace(path=resized)
        found = self._survey(options, fleet, data)
        if found and found.refusal and not options.val_fraction:
            # Data with no validation set is refused, with the advice to hold out a tenth.
            found = self._survey(options.changed(val_fraction=0.1), fleet, data)
        if not found or found.refusal:
            return None
        return DataSize(found.train_images, found.val_images, found.classes)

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
        self._record, self._new_flags, self._surveys = run.record, new_flags, {}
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
        kept = {key: value for key, value in before.items() if key not in PER_ATTEMPT_FLAGS}
        return kept | changed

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
    for name in changes.keys() & declared.keys():
        if reset := declared[name].resets:
            fleet[reset] = None
    stated = {name: None if value == "" else value for name, value in changes.items()}
    return options.changed(**fleet | stated)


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
