"""The built-in schedules: which one a run gets, what stands behind it, and `finetune`'s fit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from imagenet18 import bundle
from imagenet18.documents import read_text
from imagenet18.errors import UsageError
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import Schedule

FINETUNE, QUICK = "finetune", "quick"
QUICK_IMAGES = (1000, 100_000)  # the sizes of dataset that `quick` is for
_FOLDER = bundle.ROOT / "schedules"
_CLASSIC_MACHINES = (1, 4, 8, 16)

# After each epoch of the 2018 records' DAWNBench entries, cut off where each first passed 93%.
_TOP5 = {
    "4": """
        14.5 34.4 41.1 45.3 51.0 55.2 57.1 53.2 58.0 66.2 63.6 69.4 72.1 77.6 75.6 78.9 80.2
        82.3 80.2 83.0 86.4 88.2 89.8 89.9 90.4 91.1 91.3 93.0 93.0
    """,
    "8": """
        12.4 31.9 37.0 45.2 46.6 52.0 62.9 57.7 56.3 38.4 63.2 60.3 69.1 76.8 75.0 77.1 73.6
        78.4 83.5 83.6 86.0 88.4 89.7 89.8 90.3 90.2 90.8 91.2 91.3 93.0
    """,
    "16": """
        13.9 25.0 24.5 49.3 53.8 45.9 65.6 48.3 65.1 62.7 63.6 62.0 62.7 56.1 63.6 59.6 78.2
        79.9 76.3 87.3 88.7 89.1 89.1 88.5 89.5 88.4 89.4 89.5 89.2 89.3 88.7 91.2 91.3 91.3
        91.5 91.4 91.4 93.1
    """,
}

# `finetune` was tuned on timm's resnet18.a1_in1k. AdamW's steps do not shrink with the weights, so
# smaller weights need a lower learning rate to change by the same share.
_TUNED_RMS = 0.25
_WITHOUT_BN = 0.2  # transformers and ConvNeXts are usually fine-tuned at far lower rates
_LEAST_SHARE = 0.01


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


class Evidence(NamedTuple):
    """Why a run can be expected to reach its accuracy."""

    kind: Literal["record", "reconstructed", "untested"]
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


# By the built-in schedule's name. Its file has the source.
PUBLISHED = {
    "1": Evidence("reconstructed", "a DAWNBench entry with these phases had 93.02% top-5"),
    "4": Evidence("record", "93.01% top-5 on ImageNet, in DAWNBench, 2018"),
    "8": Evidence("record", "93.01% top-5 on ImageNet, in DAWNBench, 2018"),
    "16": Evidence("record", "93.11% top-5 on ImageNet, in DAWNBench, 2018"),
    "fast": Evidence("reconstructed", "from Alibaba's DAWNBench entry, with 93% top-5"),
    "ffcv-40": Evidence("reconstructed", "from FFCV's example, with 93.2% top-5"),
}


def record_top5(schedule: str, epoch: int) -> float | None:
    scores = _TOP5.get(schedule, "").split()
    return float(scores[epoch]) if epoch < len(scores) else None


def with_weights(
    flags: dict[str, Any], about: Mapping[str, Any], schedule: Schedule
) -> dict[str, Any]:
    """Adds to the flags what `about` says of the weights. `finetune` is also fitted to them."""
    theirs = {key: about[key] for key in ("arch", "blurpool")}
    theirs |= {key: tuple(about[key]) for key in ("mean", "std")}
    if schedule.name != FINETUNE:
        return theirs | flags
    if about["fixed_size"] or about["size"] != schedule.data[-1].size:
        theirs["size"] = about["size"]
    if "lr" not in flags:
        share = min(1, about["rms"] / _TUNED_RMS) * (1 if about["batch_norm"] else _WITHOUT_BN)
        theirs["backbone_lr_factor"] = max(_LEAST_SHARE, float(f"{share:.1g}"))
    return theirs | flags
