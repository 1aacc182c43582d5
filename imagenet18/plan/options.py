"""The options of a launch. Each is declared once: a provider's own are in its subclass."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, Self

from imagenet18.debug import ignoring
from imagenet18.declarations import (
    Declaration,
    OnResume,
    Scope,
    check_option,
    declarations,
    flag,
    option,
)
from imagenet18.errors import UsageError
from imagenet18.paths import ON_NODE, absolute, located
from imagenet18.plan import script_options
from imagenet18.recipe.catalog import builtin_names
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.recipe.settings import MAX_EPOCHS, MAX_GLOBAL_BATCH, read_setting

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(text: str) -> float:
    compact = text.lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)([smhd])", compact)
    if compact != "0" and (not parts or "".join(map("".join, parts)) != compact):
        raise ValueError("give a time, such as 90s, 20m, 1h30m or 7d")
    return sum(float(amount) * _UNITS[unit] for amount, unit in parts)


def _check_stall_timeout(text: str) -> None:
    if seconds_in(text) < 1:
        raise ValueError("give a time of a second or more, such as 5m")


def _check_name(name: str) -> None:
    """A name becomes a folder's, and is typed as an argument."""
    if not name.strip() or not name.isprintable() or "/" in name or name[0] in ".-":
        raise ValueError(
            "a run cannot be named so: use printable text with no '/', nor . or - first"
        )
    if len(name.encode()) > 100:
        raise ValueError("give a name of at most 100 bytes")


def _check_address(address: str) -> None:
    if not re.fullmatch(r"\w[\w.:-]*", address):
        raise ValueError("that is not an address; give one, or a host's name")


# The options that say how to read a dataset, and that a pack has no more use for.
READING = ("labels", "label_column", "val_fraction", "val_on_test", "skip_bad")
SIZING: dict[str, Any] = {"scope": Scope.ESTIMATE}
CHANGEABLE: dict[str, Any] = {"on_resume": OnResume.MAY_CHANGE}
FLEET, _DATA, _TRAINING, _CODE = "Fleet", "Data", "Training", "Your own code"
_LIMITS, _NETWORK = "Limits and restarts", "Network"
_OVERRIDE: dict[str, Any] = SIZING | {"topic": _TRAINING, "left_out": "the schedule's"}


@dataclass(frozen=True)
class Options:
    """The options that every provider takes. None means left out."""

    provider: str = ""
    machines: int | None = option(
        None,
        "The number of machines.",
        topic=FLEET,
        left_out="the hosts listed, or the schedule's; else 16 on AWS, and 1 elsewhere or with "
        "--pretrained",
        min=1,
        max=MAX_MACHINES,
        **SIZING,
        **CHANGEABLE,
    )
    gpus_per_machine: int | None = option(
        None,
        "The GPUs to use on each machine; on a CPU, the processes.",
        topic=FLEET,
        left_out="all that it has; under a scheduler, 1",
        min=1,
        max=MAX_GPUS_PER_MACHINE,
        **SIZING,
        **CHANGEABLE,
    )
    python: str | None = option(
        None,
        "The Python on the nodes, which must have torch.",
        "PATH",
        topic=FLEET,
        left_out="this one locally, the image's on AWS, else python3",
    )
    data: str | None = option(
        None,
        "The dataset: a folder, an archive, a pack, an S3 URL, node:PATH for one that is "
        "on the nodes, demo or synthetic.",
        "DATA",
        topic=_DATA,
        left_out="demo for a local run",
        anchor=located,
        **SIZING,
    )
    labels: tuple[str, ...] = option(
        (),
        "Read each image's class from this table.",
        "FILE",
        topic=_DATA,
        left_out="the class folders",
        anchor=lambda paths: [p if p.startswith(ON_NODE) else absolute(p) for p in paths],
        **SIZING,
    )
    label_column: str | None = option(
        None,
        "The column that holds the classes, in a table or in Parquet.",
        "NAME",
        topic=_DATA,
        left_out="found by its heading",
        **SIZING,
    )
    val_fraction: float | None = option(
        None,
        "Hold out this share of each class for validation, such as 0.2.",
        "SHARE",
        topic=_DATA,
        left_out="the data's own validation set",
        min=0.0001,
        max=0.9,
        **SIZING,
    )
    val_on_test: bool = option(False, "Validate on the test set.", topic=_DATA, **SIZING)
    skip_bad: bool = option(False, "Leave out damaged and missing images.", topic=_DATA, **SIZING)
    max_side: int | None = option(
        None,
        "When packing, shrink each image's long side to this.",
        "PX",
        topic=_DATA,
        left_out="no limit",
        min=8,
    )
    schedule: str | None = option(
        None,
        "The recipe: one from `imagenet18 schedule list`, or a file.",
        "NAME|FILE",
        topic=_TRAINING,
        left_out="the 2018 recipe for the fleet's size; finetune with --pretrained",
        autocompletion=builtin_names,
        **SIZING,
    )
    epochs: int | None = option(
        None, "Stretch the schedule to this many epochs.", min=1, max=MAX_EPOCHS, **_OVERRIDE
    )
    lr: float | None = option(
        None,
        "Scale the schedule's learning rates to this peak.",
        "PEAK",
        check=partial(read_setting, "lr"),
        **_OVERRIDE,
    )
    batch_size: int | None = option(
        None,
        "Scale the schedule's batches, so that the first is this many images over all GPUs.",
        "GLOBAL",
        min=2,
        max=MAX_GLOBAL_BATCH,
        **_OVERRIDE,
    )
    target_top1: float | None = option(
        None,
        "End at this top-1 accuracy.",
        "PERCENT",
        topic=_TRAINING,
        min=0.001,
        max=100,
        **SIZING,
    )
    target_top5: float | None = option(
        None,
        "End at this top-5 accuracy.",
        "PERCENT",
        topic=_TRAINING,
        left_out="on ImageNet, the schedule's",
        min=0.001,
        max=100,
        **SIZING,
    )
    early_stop: bool = option(True, "End when the target is reached.", topic=_TRAINING, **SIZING)
    code: str | None = option(
        None, "Upload this folder of your own code.", "DIR", topic=_CODE, anchor=absolute
    )
    script: str | None = option(
        None, "Run this script on every GPU.", "FILE", topic=_CODE, left_out="the built-in trainer"
    )
    pip: tuple[str, ...] = option(
        (),
        "Install a requirement on the nodes, or with -r FILE, a list.",
        "REQUIREMENT",
        topic=_CODE,
        anchor=script_options.read_pip,
    )
    env: tuple[str, ...] = option(
        (),
        "Set a variable for the workers.",
        "KEY=VALUE",
        topic=_CODE,
        check=script_options.check_env,
    )
    secret: tuple[str, ...] = option(
        (),
        "Pass a variable from your shell, without recording its value.",
        "KEY",
        topic=_CODE,
        check=script_options.check_secret,
    )
    max_cost: float | None = option(
        None,
        "The most to pay for rented machines, over all attempts.",
        "USD",
        topic=_LIMITS,
        left_out="as --max-hours allows",
        min=0,
        max=1e7,
        rented=True,
        **CHANGEABLE,
    )
    max_hours: float | None = option(
        None,
        "The most time for all attempts; under a scheduler, for each job.",
        "HOURS",
        topic=_LIMITS,
        left_out="twice the slowest estimate, and half an hour; none on your own machines",
        min=0,
        max=1e4,
        **CHANGEABLE,
    )
    max_restarts: int = option(
        3,
        "How often to restart after a crash or a lost machine.",
        topic=_LIMITS,
        min=0,
        max=100,
        **CHANGEABLE,
    )
    stall_timeout: str = option(
        "3m",
        "End an attempt that hangs this long.",
        "TIME",
        topic=_LIMITS,
        check=_check_stall_timeout,
        **CHANGEABLE,
    )
    keep: str = option(
        "0",
        "Keep rented machines this long after the run, for --on.",
        "TIME",
        topic=_LIMITS,
        check=seconds_in,
        rented=True,
    )
    rings: Literal["recipe", "striped", "none"] = option(
        "recipe", "Choose the ring orders of the all-reduce.", topic=_NETWORK
    )
    launcher: Literal["launch", "torchrun"] = option(
        "launch", "Start workers with torch.distributed.launch or torchrun.", topic=_NETWORK
    )
    master_addr: str | None = option(
        None,
        "Node 0's address, as the other nodes reach it.",
        "ADDRESS",
        topic=_NETWORK,
        left_out="found at launch",
        check=_check_address,
        **CHANGEABLE,
    )
    interface: str | None = option(
        None,
        "The network interface to train on.",
        "NAME",
        topic=_NETWORK,
        left_out="found at launch",
        **CHANGEABLE,
    )
    name: str = option(
        "imagenet",
        "Name the run. It is called NAME-MACHINES, and NAME alone finds it.",
        "NAME",
        check=_check_name,
    )
    trainer_flags: tuple[str, ...] = ()  # the words after `--`; with a script, its arguments
    others: dict[str, Any] = field(default_factory=dict, repr=False)  # other providers' options

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return declarations(cls)  # type: ignore[arg-type]

    @classmethod
    def for_rented_machines(cls) -> list[str]:
        return [name for name, declared in cls.declarations().items() if declared.rented]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds options from JSON or flags.

        A stored value that fails its check is left out, so that its run can still be ended. A
        resume refuses it.
        """
        own = {f.name for f in fields(cls)}
        declared, chosen = cls.declarations(), dict[str, Any]()
        for name, value in values.items():
            if name not in own or value is None:
                continue
            with ignoring(UsageError):
                check_option(name, declared.get(name), value)
                chosen[name] = tuple(value) if isinstance(value, list) else value
        others: dict[str, Any] = {name: value for name, value in values.items() if name not in own}
        return cls(**chosen, others=others)

    def values(self) -> dict[str, Any]:
        return self.others | {name: v for name, v in vars(self).items() if name != "others"}

    def stored(self) -> dict[str, Any]:
        declared = self.declarations()
        once = [name for name in declared if declared[name].on_resume == OnResume.FORGOTTEN]
        return self.values() | dict.fromkeys(once)

    def reading(self) -> dict[str, Any]:
        """Returns those of READING that are given."""
        return {name: getattr(self, name) for name in READING if getattr(self, name)}

    def job_time_limits(self) -> dict[str, float]:
        """Returns the seconds that each option allows a scheduler's job. The least holds."""
        return {} if self.max_hours is None else {"--max-hours": self.max_hours * 3600}

    def as_flags(self) -> list[str]:
        """Returns the flags of the declared options that are not at their defaults."""
        argv = []
        for name in self.declarations():
            value = getattr(self, name)
            if value == getattr(type(self), name):
                continue
            if isinstance(value, bool):
                argv.append(flag(name if value else f"no_{name}"))
            else:
                for each in value if isinstance(value, tuple) else [value]:
                    argv += [flag(name), str(each)]
        return argv

    def changed(self, **changes: Any) -> Self:
        return self.of(self.values() | changes)
