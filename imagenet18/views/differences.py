"""Finds what differs between runs: their data, fleet, schedule and settings."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from imagenet18.formats.job import INITIAL_WEIGHTS
from imagenet18.formats.record import RunRecord
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.options import flag
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.settings import TrainConfig

# These say where a run is, or the launcher chooses them, and they change no result.
_INCIDENTAL = ("name", "logdir", "spare", "auto_resume", "schedule", "phases")


def differences(runs: list[tuple[RunRecord, Mapping[str, Any]]]) -> dict[str, list[str]]:
    """Takes each run's record and last `start` event, and returns its values that differ."""
    described = [_describe(*run) for run in runs]
    labels = dict.fromkeys(label for each in described for label in each)
    rows = {label: [each.get(label) for each in described] for label in labels}
    if len(set(rows["Schedule"])) > 1:
        del rows["Phases"]
    return {
        label: [value or "-" for value in values]
        for label, values in rows.items()
        if len(set(values)) > 1
    }


def data_name(record: RunRecord, start: Mapping[str, Any]) -> str:
    """Returns the data as the user named it. The nodes may know it only by a cache's path."""
    return str(record.options.get("data") or start.get("data") or record.data)


def _describe(record: RunRecord, start: Mapping[str, Any]) -> dict[str, str | None]:
    settings = start.get("settings") or parse_flags(record.trainer_flags)[0]
    settings = asdict(TrainConfig()) | settings
    for key in (key for key in ("pretrained", "resume") if settings[key] == INITIAL_WEIGHTS):
        # The nodes knew the weights by another name.
        settings[key] = parse_flags(_user_flags(record))[0].get(key, INITIAL_WEIGHTS)
    script = record.options.get("script")
    phases = record.schedule.get("phases") or settings["phases"]
    return {
        "Data": data_name(record, start),
        "Images": "{train_images:,} + {val_images:,}".format_map(start) if start else None,
        "Provider": record.provider,
        "Hardware": start.get("device"),
        "Machines": str(record.machines),
        "Processes a machine": str(record.gpus_per_machine),
        "Script": script and " ".join([script, *_user_flags(record)]),
        "Code": record.code and record.code[:12],
        "Schedule": record.schedule_name or settings["schedule"],
        "Phases": f"version {short_hash(json.dumps(phases, sort_keys=True))[:6]}",
        **{flag(key): _shown(v) for key, v in settings.items() if key not in _INCIDENTAL},
        **start.get("versions", {}),
    }


def _user_flags(record: RunRecord) -> list[str]:
    return list(record.options.get("trainer_flags") or [])


def _shown(value: Any) -> str | None:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return None if value is None else str(value)
