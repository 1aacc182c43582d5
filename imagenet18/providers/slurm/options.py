"""Slurm's options, and the flags of sbatch and srun that follow from them."""

import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from imagenet18.declarations import option
from imagenet18.errors import UsageError
from imagenet18.formats.job import stop_margin
from imagenet18.plan.options import CHANGEABLE, SIZING
from imagenet18.plan.plan import Plan
from imagenet18.providers.nodes import LoginOptions
from imagenet18.providers.scheduler import SchedulerOptions, cores_of
from imagenet18.remote.hosts import parse_host

Flags = dict[str, str | None]  # by their long names; None for a flag with no value

_SHORT = {
    "A": "account",
    "c": "cpus-per-task",
    "C": "constraint",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
# Each of these contradicts one of ours, and so takes its place.
_REPLACES = {"no-requeue": "requeue", "cpus-per-gpu": "cpus-per-task"} | dict.fromkeys(
    ("gpus", "gpus-per-node", "gpus-per-task"), "gres"
)
_MARGIN_SECONDS = 120  # before a partition's default time limit, which may be short
_THEIR_TIME = "--sbatch --time"
_NOT_ONE_JOB = ("array", "wrap", "wait", "test-only", "chdir")


def parse_flag(text: str) -> tuple[str, str | None]:
    """Reads `--name=value`, `--name value`, `name=value`, `--name` or `-p value`."""
    found = re.fullmatch(r"(-{0,2})([A-Za-z][a-z\d-]*)(?:(?:=|\s+)(.*))?", text.strip())
    if not found or not text.strip().isprintable():
        raise ValueError("give one flag on one line, such as --qos=high; --gres= removes one")
    dashes, name, value = found.groups()
    if len(name) == 1 or dashes == "-":
        if name not in _SHORT:
            raise ValueError("give the flag's long name, as --name=value")
        name = _SHORT[name]
    return name, value


def _check_sbatch(text: str) -> None:
    name, value = parse_flag(text)
    if name in _NOT_ONE_JOB:
        raise ValueError("a run is one job in a folder of its own, which --workdir chooses")
    if name == "time" and value:
        seconds_of(value)


def _check_line(text: str) -> None:
    if not text.isprintable():
        raise ValueError("give one line")


def _check_login(text: str) -> None:
    parse_host(text, "--login")


@dataclass(frozen=True)
class SlurmOptions(SchedulerOptions, LoginOptions):
    login: str | None = option(
        None,
        "Submit from this login node, over SSH.",
        "HOST",
        left_out="this computer",
        check=_check_login,
        **SIZING,
    )
    partition: str | None = option(
        None,
        "Submit to this partition.",
        "NAME",
        left_out="the site's default",
        check=_check_line,
        **SIZING,
        **CHANGEABLE,
    )
    account: str | None = option(
        None,
        "Charge this account.",
        "NAME",
        left_out="the site's default",
        check=_check_line,
        **CHANGEABLE,
    )
    sbatch: tuple[str, ...] = option(
        (),
        "Add or replace a flag of sbatch; --NAME= removes one.",
        "FLAG",
        check=_check_sbatch,
        **CHANGEABLE,
    )
    srun: tuple[str, ...] = option(
        (), "Add or replace a flag of srun.", "FLAG", check=parse_flag, **CHANGEABLE
    )
    setup: tuple[str, ...] = option(
        (), "Run this shell line first, such as `module load pytorch`.", "COMMAND", **CHANGEABLE
    )
    prefix: str | None = option(
        None,
        "Run the job under this command, such as `apptainer exec`.",
        "COMMAND",
        check=shlex.split,
        **CHANGEABLE,
    )

    def job_time_limits(self) -> dict[str, float]:
        """Slurm counts whole minutes. `--sbatch=--time=` leaves the limit to the partition."""
        limits = {name: round(s) // 60 * 60.0 for name, s in super().job_time_limits().items()}
        theirs = dict(map(parse_flag, self.sbatch))
        if "time" in theirs:
            limits[_THEIR_TIME] = seconds_of(theirs["time"]) if theirs["time"] else math.inf
        return limits

    @property
    def uses_pyxis(self) -> bool:
        return any(
            parse_flag(text)[0].startswith("container") for text in (*self.srun, *self.sbatch)
        )

    @property
    def uses_login_environment(self) -> bool:
        """Whether the job sees the files and programs that the login node does."""
        return not (self.setup or self.prefix or self.uses_pyxis)


def sbatch_flags(plan: Plan, options: SlurmOptions) -> Flags:
    fleet = plan.fleet
    given = {
        "partition": options.partition,
        "account": options.account,
        # By node: a GPU for each task would hide the others from NCCL.
        "gres": f"gpu:{fleet.gpus_per_machine}" if fleet.on_gpu else None,
        "time": str(math.ceil(plan.budget.seconds / 60)) if plan.budget else None,
    }
    ours: Flags = {
        "job-name": plan.run,
        "nodes": str(fleet.machines),
        "ntasks-per-node": "1",
        "cpus-per-task": str(cores_of(options, fleet)),
        **{name: value for name, value in given.items() if value},
    }
    theirs = options.sbatch
    if plan.budget and plan.budget.reason != _THEIR_TIME:  # a longer --time yields to --max-hours
        theirs = tuple(text for text in theirs if parse_flag(text)[0] != "time")
    limit = _merged(ours, theirs).get("time")
    margin = stop_margin(seconds_of(limit)) if limit else _MARGIN_SECONDS
    # To the batch shell alone: the tasks' children have no handler, and NCCL may catch USR1.
    ours |= {"signal": f"B:USR2@{margin:.0f}", "requeue": None}
    flags = _merged(ours | {"output": "slurm-%j.out", "open-mode": "append"}, theirs)
    nodes = flags.get("nodes")
    if nodes not in (None, str(fleet.machines)):
        raise UsageError(
            f"--sbatch asks for {nodes} nodes, and the run has {fleet.machines}", "give --machines"
        )
    return flags


def srun_flags(sbatch: Flags, options: SlurmOptions) -> Flags:
    ours: Flags = {"ntasks-per-node": "1", "export": "ALL", "unbuffered": None}
    if cores := sbatch.get("cpus-per-task"):  # from 22.05 until 23.11, srun does not inherit it
        ours["cpus-per-task"] = cores
    # The agents end each other, once all have saved. The wait is for one that hangs.
    return _merged(ours | {"kill-on-bad-exit": "0", "wait": "180"}, options.srun)


def seconds_of(limit: str) -> float:
    """Reads a time as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if limit.lower() in ("infinite", "unlimited"):
        return math.inf
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit, re.ASCII)
    if not found:
        raise ValueError("give a time as Slurm does, such as 90, 1:30:00 or 2-00")
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = 86_400 * int(found[1] or 0) + sum(p * u for p, u in zip(parts, units, strict=False))
    return seconds or math.inf


def _merged(ours: Flags, theirs: Iterable[str]) -> Flags:
    parsed = list(map(parse_flag, theirs))
    replaced = {_REPLACES.get(name) for name, value in parsed if value != ""}
    flags = {name: value for name, value in ours.items() if name not in replaced} | dict(parsed)
    return {name: value for name, value in flags.items() if value != ""}
