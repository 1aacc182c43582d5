"""Finds a schedule: by name among those shipped, by path, or by the size of the fleet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.recipe.document import read_text
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Schedule

FINETUNE, QUICK = "finetune", "quick"
QUICK_IMAGES = (1000, 100_000)  # the sizes of dataset that `quick` is for
_FOLDER = bundle.ROOT / "schedules"
_CLASSIC_MACHINES = (1, 4, 8, 16)


def builtin_names() -> list[str]:
    names = [path.stem for path in _FOLDER.glob("*.yaml")]
    return sorted(names, key=lambda name: (not name.isdigit(), name.zfill(3)))


def is_for_imagenet(name: str) -> bool:
    return name in builtin_names() and name not in (FINETUNE, QUICK, "demo")


def summary(name: str) -> str:
    """Returns a built-in schedule's first comment line."""
    return (_FOLDER / f"{name}.yaml").read_text("utf-8").partition("\n")[0].removeprefix("# ")


def load_schedule(name_or_path: str) -> Schedule:
    if name_or_path in builtin_names():
        return parse_schedule((_FOLDER / f"{name_or_path}.yaml").read_text("utf-8"), name_or_path)
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise UsageError(
            f"there is no schedule or file named {name_or_path!r}",
            f"give a file's path, or one of: {', '.join(builtin_names())}",
        )
    return parse_schedule(read_text(path), name_or_path)


def tuned_settings(schedule: Schedule) -> dict[str, Any]:
    """Returns a schedule's `trainer` section, which a resumed run's copy of a built-in lacks."""
    if schedule.trainer or schedule.name not in builtin_names():
        return schedule.trainer
    return load_schedule(schedule.name).trainer


def default_schedule(data: str | None, world: int, flags: Mapping[str, Any]) -> str:
    """Returns the nearest classic recipe at or below that many GPUs, unless another suits."""
    if "pretrained" in flags:
        return FINETUNE
    if data == "demo":
        return "demo"
    return str(max(m for m in _CLASSIC_MACHINES if m == 1 or m * 8 <= world))


def schedule_from_flags(flags: Mapping[str, Any], otherwise: str) -> Schedule:
    """Returns the schedule that the trainer's flags give or name, or else `otherwise`."""
    if "phases" in flags and "schedule" in flags:
        raise UsageError("--phases and --schedule each give a whole schedule", "keep one of them")
    if "phases" in flags:
        return parse_schedule(flags["phases"], "--phases")
    return load_schedule(flags.get("schedule", otherwise))
