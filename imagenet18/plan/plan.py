"""The plan: everything that a launch will do, decided before it does any of it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Fleet
from imagenet18.plan.forecast import Forecast, forecast
from imagenet18.plan.instances import InstanceType
from imagenet18.plan.money import Budget, Spent, make_budget, parse_duration
from imagenet18.plan.options import Options
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.estimate import Speed
from imagenet18.recipe.schedule import Epoch, Schedule, phase_starts
from imagenet18.recipe.settings import TrainConfig, combine, override_notes, to_flags

SCHEDULE_FILE = "schedule.json"
_LONGEST_INLINE_SCHEDULE = 60_000  # Linux limits one argument to 128 KiB
_SMALL_BATCH = 8
_MAY_MISS = (
    "The records passed the target narrowly, so a healthy run can miss it; "
    "`resume --extra-epochs 2` then goes on."
)
_PIXELS_IN_16_GB = 224 * 224**2  # the 2018 recipe's largest pass of ResNet-50


@dataclass(frozen=True)
class Past:
    """What a plan knows of the run that it continues, and of others on the same hardware."""

    run_id: str | None = None
    attempts: int = 0
    epoch: int = 0
    spent: Spent = field(default_factory=Spent)
    speeds: dict[str, tuple[Speed, ...]] = field(default_factory=dict)  # by `hardware_key`


@dataclass(frozen=True)
class Plan:
    run: str
    run_id: str | None  # a new run has none until it starts
    attempt: int
    options: Options
    fleet: Fleet
    schedule: Schedule
    epochs: tuple[Epoch, ...]
    settings: TrainConfig
    forecast: Forecast | None
    budget: Budget | None
    notes: tuple[str, ...]

    @property
    def trainer_argv(self) -> list[str]:
        return [self.fleet.data, *to_flags(self.settings)]


def base_name(name: str, machines: int) -> str:
    """A name becomes a folder's, and is typed as an argument. Any other text is welcome."""
    if not name.strip() or not name.isprintable() or "/" in name or name[0] in ".-":
        raise UsageError(
            f"a run cannot be named {name!r}",
            "use printable text with no '/', nor '.' or '-' first",
        )
    if len(name.encode()) > 100:
        raise UsageError("the name is longer than 100 bytes", "shorten --name")
    return f"{name}-{machines}"


def hardware_key(options: Options, fleet: Fleet, settings: TrainConfig) -> str:
    """Runs with the same key can speak for each other's speed."""
    place = fleet.instance.name if fleet.instance else options.hosts or options.provider
    return f"{place} {settings.device} {settings.arch} {settings.precision}"


def make_plan(
    run: str, options: Options, fleet: Fleet, schedule: Schedule, flags: dict[str, Any], past: Past
) -> Plan:
    """`flags` are the trainer's, already parsed. They win over everything else."""
    if options.master_addr is not None and not re.fullmatch(r"\w[\w.:-]*", options.master_addr):
        raise UsageError(f"--master-addr {options.master_addr!r} is not an address or a host name")
    if not parse_duration(options.stall_timeout, "--stall-timeout"):
        raise UsageError("--stall-timeout cannot be 0", "give a time, such as 5m")
    overrides = {key: value for key, value in flags.items() if key not in ("schedule", "phases")}
    chosen = _launcher_settings(run, options, fleet, schedule, past) | overrides
    settings = combine(schedule.trainer, chosen, on_gpu=fleet.on_gpu)
    schedule, epochs = apply_config(schedule, settings, fleet.world)

    has_target = _stops_at_a_published_target(schedule, settings)
    measured = past.speeds.get(hardware_key(options, fleet, settings), ())
    remaining = epochs[min(max(past.epoch, settings.start_epoch), len(epochs) - 1) :]
    expected = forecast(fleet, remaining, settings, has_target, measured)
    budget = None
    if fleet.instance and expected:
        slowest = expected.seconds * expected.slowest
        budget = make_budget(options, fleet.ceiling_hourly_usd, slowest, past.spent)
    notes = (*fleet.notes, *schedule.warnings, *_notes(options, fleet, schedule, epochs))
    notes += tuple(override_notes(schedule.trainer, flags))
    if expected and expected.seconds_to_target and not (settings.bench or settings.extra_epochs):
        notes += (_MAY_MISS,)
    if budget and expected and not settings.bench:
        notes += _budget_notes(budget, expected)
    if fleet.instance and fleet.on_gpu:
        notes += _check_gpu(fleet.instance, settings, epochs)
    return Plan(
        run=run,
        run_id=past.run_id,
        attempt=past.attempts + 1,
        options=options,
        fleet=fleet,
        schedule=schedule,
        epochs=epochs,
        settings=settings,
        forecast=expected,
        budget=budget,
        notes=notes,
    )


def schedule_text(schedule: Schedule) -> str:
    return json.dumps(schedule.written, separators=(",", ":"), ensure_ascii=False)


def _launcher_settings(
    run: str, options: Options, fleet: Fleet, schedule: Schedule, past: Past
) -> dict[str, Any]:
    text = schedule_text(schedule)
    inline = len(text.encode()) <= _LONGEST_INLINE_SCHEDULE
    return {
        "name": run,
        "phases": text if inline else None,
        "schedule": None if inline else SCHEDULE_FILE,
        "epochs": options.epochs,
        "target_top5": options.target_top5,
        "no_early_stop": not options.early_stop,
        # Always named, so that a GPU that torch cannot use is an error and not a slow run.
        "device": "cuda" if fleet.on_gpu else "cpu",
        "striped": options.rings == "striped",
        "spare": fleet.keeps_a_spare,
        "auto_resume": past.attempts > 0,
    }


def _stops_at_a_published_target(schedule: Schedule, settings: TrainConfig) -> bool:
    """Nobody knows when a higher one would be reached. A lower one comes no later."""
    if settings.no_early_stop or not schedule.target_top5:
        return False
    if settings.optimizer != schedule.trainer.get("optimizer", TrainConfig.optimizer):
        return False
    return (settings.target_top5 or 0) <= schedule.target_top5


def _notes(
    options: Options, fleet: Fleet, schedule: Schedule, epochs: tuple[Epoch, ...]
) -> list[str]:
    notes = []
    if not fleet.instance and (options.max_cost or options.max_hours or options.spot):
        notes.append("--max-cost, --max-hours and --spot are for AWS, and do nothing here.")
    if options.rings == "recipe" and fleet.machines > 1:
        notes.append("Only NCCL 2.4 and older read NCCL_RINGS; --rings striped works on any.")
    if schedule.tuned_world not in (None, fleet.world):
        processes = "process" if schedule.tuned_world == 1 else "processes"
        notes.append(
            f"The schedule was tuned for {schedule.tuned_world} {processes}; "
            f"its global batch is kept on {fleet.world}."
        )
    notes += [
        f"From epoch {epoch.number} the global batch is rounded to {epoch.global_batch:,}, "
        f"and the rate is multiplied by {epoch.lr_scale:.4g} to match."
        for epoch in phase_starts(epochs)
        if epoch.lr_scale != 1
    ]
    if (smallest := min(epoch.batch // epoch.passes for epoch in epochs)) < _SMALL_BATCH:
        notes.append(f"Batch norm will see only {smallest} images at once, which costs accuracy.")
    return notes


def _budget_notes(budget: Budget, expected: Forecast) -> tuple[str, ...]:
    if (share := budget.seconds / expected.expected_seconds) < 1:
        return (f"{budget.reason} will not reach the end: it allows {share:.0%} of the estimate.",)
    if budget.seconds < max(expected.seconds, expected.expected_seconds * expected.slowest):
        return (f"{budget.reason} will not reach the end if the run is slow or misses its target.",)
    return ()


def _check_gpu(
    instance: InstanceType, settings: TrainConfig, epochs: tuple[Epoch, ...]
) -> tuple[str, ...]:
    """The V100 and the T4 have no bf16, and mostly 16 GB."""
    if instance.gpu not in ("V100", "T4"):
        return ()
    if settings.precision == "bf16":
        raise UsageError(f"the {instance.gpu} of {instance.name} has no bf16", "use --fp16")
    largest = max(epochs, key=lambda epoch: epoch.batch / epoch.passes * epoch.data.size**2)
    fits = _PIXELS_IN_16_GB // largest.data.size**2
    if largest.batch / largest.passes > fits and settings.arch in ("resnet50", "resnet101"):
        return (f"At {largest.data.size} px, a 16 GB GPU may need `-- --micro-batch {fits}`.",)
    return ()
