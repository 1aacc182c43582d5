"""The options of a launch. Each is declared once: a provider's own are in its subclass.

A field's name gives its flag and its config key, and its type gives what the flag takes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum
from typing import Any, Literal, NamedTuple, Self

from imagenet18.debug import ignoring
from imagenet18.errors import UsageError
from imagenet18.paths import ON_NODE, absolute, located
from imagenet18.plan import script_options
from imagenet18.recipe.catalog import builtin_names
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.recipe.settings import MAX_EPOCHS, MAX_GLOBAL_BATCH

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Scope(IntEnum):
    """Which commands take an option. Each scope includes those before it."""

    FIND = 1  # all that look for a run
    ESTIMATE = 2
    LAUNCH = 3


class OnResume(Enum):
    FIXED = "stays as it was launched"
    FORGOTTEN = "applies only to the launch, and is not stored"
    MAY_CHANGE = "may be given again"
    NEW_MACHINES = "may be given again, and then other machines are rented"


class Declaration(NamedTuple):
    help: str
    metavar: str | None
    scope: Scope
    on_resume: OnResume
    check: Callable[[Any], object] | None  # raises ValueError, saying what to give
    anchor: Callable[[Any], Any] | None  # makes a path mean the same from any folder
    resets: str | None  # the option that is worked out again if a resume changes this one
    typer: dict[str, Any]


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    scope: Scope = Scope.LAUNCH,
    on_resume: OnResume = OnResume.FIXED,
    check: Callable[[Any], object] | None = None,
    anchor: Callable[[Any], Any] | None = None,
    resets: str | None = None,
    **typer: Any,
) -> Any:
    declared = Declaration(help, metavar, scope, on_resume, check, anchor, resets, typer)
    return field(default=default, metadata={"option": declared})


def seconds_in(text: str) -> float:
    compact = text.lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)([smhd])", compact)
    if compact != "0" and (not parts or "".join(map("".join, parts)) != compact):
        raise ValueError("give a time, such as 90s, 20m or 1h30m")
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


def _check_lr(text: str) -> None:
    if not 0 < float(text) <= 100:
        raise ValueError("give a number above 0, up to 100")


# The options that say how to read a dataset, and that a pack has no more use for.
READING = ("labels", "label_column", "val_fraction", "val_on_test", "skip_bad")
SIZING: dict[str, Any] = {"scope": Scope.ESTIMATE}
CHANGEABLE: dict[str, Any] = {"on_resume": OnResume.MAY_CHANGE}


@dataclass(frozen=True)
class Options:
    """The options that every provider takes. None means left out."""

    provider: str = ""
    name: str = option("imagenet", "The run is called NAME-MACHINES.", "TEXT", check=_check_name)
    machines: int | None = option(
        None, "How many machines.", min=1, max=MAX_MACHINES, **SIZING, **CHANGEABLE
    )
    gpus_per_machine: int | None = option(
        None, "On a CPU, processes.", min=1, max=MAX_GPUS_PER_MACHINE, **SIZING, **CHANGEABLE
    )
    schedule: str | None = option(
        None, "Left out, by the fleet's size.", "NAME|FILE", autocompletion=builtin_names, **SIZING
    )
    data: str | None = option(
        None, "A folder, a URL, node:PATH, demo or synthetic.", "DATA", anchor=located, **SIZING
    )
    labels: tuple[str, ...] = option(
        (),
        "A table of files and their classes.",
        "FILE",
        anchor=lambda paths: [p if p.startswith(ON_NODE) else absolute(p) for p in paths],
        **SIZING,
    )
    label_column: str | None = option(
        None, "The column of classes, in a table or in Parquet.", "NAME", **SIZING
    )
    val_fraction: float | None = option(
        None, "With no validation set, hold this much out.", min=0.0001, max=0.9, **SIZING
    )
    val_on_test: bool = option(False, "Validate on the test set.", **SIZING)
    skip_bad: bool = option(False, "Leave damaged and missing images out, and go on.", **SIZING)
    max_side: int | None = option(None, "In a pack, shrink each image's long side to this.", min=8)
    epochs: int | None = option(
        None, "Stretch the schedule to this.", min=1, max=MAX_EPOCHS, **SIZING
    )
    lr: float | None = option(
        None, "Scale the schedule's learning rates to this peak.", "PEAK", check=_check_lr, **SIZING
    )
    batch_size: int | None = option(
        None,
        "Scale the schedule's batches: the first, on all GPUs.",
        "GLOBAL",
        min=2,
        max=MAX_GLOBAL_BATCH,
        **SIZING,
    )
    target_top1: float | None = option(
        None, "End at this top-1 accuracy, in percent.", min=0.001, max=100, **SIZING
    )
    target_top5: float | None = option(
        None, "End at this top-5 accuracy, in percent, on any data.", min=0.001, max=100, **SIZING
    )
    early_stop: bool = option(True, "End when the target is reached.", **SIZING)
    code: str | None = option(None, "Upload this folder of your own code.", "DIR", anchor=absolute)
    script: str | None = option(None, "Run this in place of the built-in trainer.", "FILE")
    pip: tuple[str, ...] = option(
        (), "Install a requirement, or -r FILE.", "REQUIREMENT", anchor=script_options.read_pip
    )
    env: tuple[str, ...] = option(
        (), "Set a variable for the workers.", "KEY=VALUE", check=script_options.check_env
    )
    secret: tuple[str, ...] = option(
        (), "Pass this variable of yours, unrecorded.", "KEY", check=script_options.check_secret
    )
    rings: Literal["recipe", "striped", "none"] = option("recipe", "The order of the all-reduce.")
    launcher: Literal["launch", "torchrun"] = option(
        "launch", "Start workers with torch.distributed.launch or torchrun."
    )
    master_addr: str | None = option(
        None, "Node 0, as the other nodes reach it.", "ADDRESS", check=_check_address, **CHANGEABLE
    )
    interface: str | None = option(None, "The network interface to train on.", "NAME", **CHANGEABLE)
    python: str | None = option(None, "The nodes' Python, with torch installed.", "PATH")
    max_restarts: int = option(3, "After a crash or a lost machine.", min=0, max=100, **CHANGEABLE)
    stall_timeout: str = option(
        "3m",
        "End an attempt that hangs this long.",
        "TIME",
        check=_check_stall_timeout,
        **CHANGEABLE,
    )
    max_cost: float | None = option(
        None, "The most to pay for all attempts together.", "USD", min=0, max=1e7, **CHANGEABLE
    )
    max_hours: float | None = option(
        None,
        "The most time for all attempts; under a scheduler, for each job.",
        min=0,
        max=1e4,
        **CHANGEABLE,
    )
    keep: str = option(
        "0", "Keep rented machines this long at the end, for --on.", "TIME", check=seconds_in
    )
    trainer_flags: tuple[str, ...] = ()  # the words after `--`; with a script, its arguments
    others: dict[str, Any] = field(default_factory=dict, repr=False)  # other providers' options

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return {f.name: f.metadata["option"] for f in fields(cls) if "option" in f.metadata}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds options from JSON or flags. A stored value that fails its check is left out."""
        own = {f.name for f in fields(cls)}
        declared, chosen = cls.declarations(), dict[str, Any]()
        for name in own & values.keys():
            with ignoring(UsageError):
                if (value := values[name]) is not None:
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
        return {name: value for name in READING if (value := getattr(self, name))}

    def changed(self, **changes: Any) -> Self:
        return self.of(self.values() | changes)


def check_option(name: str, declared: Declaration | None, value: Any) -> None:
    if declared and declared.check:
        for each in value if isinstance(value, list | tuple) else [value]:
            try:
                declared.check(str(each))
            except ValueError as error:
                raise UsageError(f"{flag(name)} cannot be {each!r}", str(error)) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
