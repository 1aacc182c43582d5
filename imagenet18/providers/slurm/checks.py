"""Asks Slurm whether it would take the job, and whether the job could ever start."""

import math
import os
import re
import shlex
from dataclasses import replace
from typing import NamedTuple

from imagenet18.paths import GENERATED_DATA, ON_NODE
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.providers.deploy import check_wheelhouse
from imagenet18.providers.slurm.login import LoginNode
from imagenet18.providers.slurm.options import Flags, SlurmOptions, sbatch_flags, seconds_of
from imagenet18.providers.slurm.script import batch_script, in_job_environment
from imagenet18.text import duration

SITE_FIX = "change or remove the flag that it names with --sbatch; --dry-run shows them all"
_MOST_USEFUL_CORES = 12  # for each GPU
_EXPAND = 'case $path in "~" | "~/"*) path=$HOME${path#"~"} ;; /*) ;; *) path=$PWD/$path ;; esac'
_FIND_WORKDIR = f"""
command -v sbatch >/dev/null || {{ echo "there is no sbatch" >&2; exit 127; }}
{_EXPAND}
parent=$path
until [ -e "$parent" ]; do parent=$(dirname "$parent"); done
[ -d "$parent" ] && [ -w "$parent" ] || {{ echo "$path cannot be written" >&2; exit 1; }}
printf '\\n%s' "$path"
"""
_PROBE = """
import importlib.util, sys
if sys.version_info < (3, 11):
    sys.exit("%s is older than Python 3.11" % sys.executable)
if not importlib.util.find_spec("torch"):
    sys.exit("%s has no torch" % sys.executable)
"""


class Partition(NamedTuple):
    """The most that the job's partitions offer."""

    name: str
    seconds: float
    cores_per_gpu: int


class Site(NamedTuple):
    workdir: str  # absolute
    partition: Partition | None


def run_checks(
    login: LoginNode, plan: Plan, options: SlurmOptions
) -> tuple[list[Finding], Site | None]:
    name = options.login or "this computer"
    found = login.shell(f"path={shlex.quote(options.workdir)}{_FIND_WORKDIR}", {})
    if found.status:
        fix = "give --login HOST" if found.status == 127 else "give another --workdir"
        return [Finding("login", "failure", f"on {name}, {found.message}", fix)], None
    partition = _find_partition(login, sbatch_flags(plan, options))
    site = Site(os.fsdecode(found.stdout.rpartition(b"\n")[2]), partition)
    if partition and plan.budget and options.max_hours is None:  # as the next plan will have it
        seconds = min(plan.budget.seconds, partition.seconds)
        plan = replace(plan, budget=replace(plan.budget, seconds=seconds))
    flags = sbatch_flags(plan, options)
    return [
        Finding("login", "ok", f"{name}, with runs in {site.workdir}"),
        _try_script(login, batch_script(plan, options), flags),
        *(_check_time_limit(flags, partition) if partition else []),
        *(_check_cores(plan, flags, partition) if partition and not options.cores else []),
        *([] if options.uses_pyxis else [_check_python(login, plan, options)]),
        *_check_data(login, options),
        *check_wheelhouse(options.wheelhouse),
    ], site


def _find_partition(login: LoginNode, flags: Flags) -> Partition | None:
    clusters = [f"--clusters={flags['clusters']}"] if flags.get("clusters") else []
    rows = login.table(["sinfo", "--all", "--exact", *clusters], "%P|%l|%c|%G")
    named = (flags.get("partition") or "").split(",")
    rows = [row for row in rows if row[0].rstrip("*") in named or (not named[0] and "*" in row[0])]
    if not rows:
        return None
    shares = [
        int(cores.rstrip("+")) // int(gpus[1])
        for _, _, cores, gres in rows
        if (gpus := re.search(r"\bgpu:(?:[^:,]+:)?([1-9]\d*)(?:[(,]|$)", gres))
    ]
    limit = max(seconds_of(row[1]) if row[1][0].isdigit() else math.inf for row in rows)
    return Partition(rows[0][0].rstrip("*"), limit, min(shares, default=0))


def _try_script(login: LoginNode, script: str, flags: Flags) -> Finding:
    result = login.shell("sbatch --test-only", flags, script.encode())
    if result.status:
        return Finding("sbatch", "failure", result.message, SITE_FIX)
    start = re.search(r"to start at (\S+)", result.message)
    return Finding("sbatch", "ok", f"the job would start by {start[1]}" if start else "accepted")


def _check_time_limit(flags: Flags, partition: Partition) -> list[Finding]:
    """Slurm accepts too long a limit, and lets the job wait for ever, unless a QOS allows it."""
    if seconds_of(flags.get("time") or "1") <= partition.seconds:
        return []
    detail = f"--time={flags['time']} is over {partition.name}'s {duration(partition.seconds)}"
    hours = math.floor(partition.seconds / 36) / 100
    fix = f"give --max-hours {hours:g}; the run then continues, up to --max-restarts times"
    return [Finding("time limit", "warning" if "qos" in flags else "failure", detail, fix)]


def _check_cores(plan: Plan, flags: Flags, partition: Partition) -> list[Finding]:
    useful = min(partition.cores_per_gpu, _MOST_USEFUL_CORES) * plan.fleet.gpus_per_machine
    asked = flags.get("cpus-per-task") or ""
    if not (plan.fleet.on_gpu and asked.isdecimal() and int(asked) < useful):
        return []
    detail = f"the job asks for {asked} cores a node, and the loader may need more"
    return [Finding("cores", "warning", detail, f"the nodes allow --cores {useful}")]


def _check_python(login: LoginNode, plan: Plan, options: SlurmOptions) -> Finding:
    """Tries `--setup` and the job's Python now, and not after a wait in the queue."""
    python = plan.fleet.nodes[0].python
    argv = in_job_environment(options, [python, "-c", _PROBE])
    result = login.connection.run(argv, timeout=300)
    if result.status:
        fix = "give --python, or --setup with what brings torch; both must work on the login node"
        return Finding("python", "failure", result.message, fix)
    return Finding("python", "ok", f"{python} has torch")


def _check_data(login: LoginNode, options: SlurmOptions) -> list[Finding]:
    data = options.data or ""
    if not data or data in GENERATED_DATA or (options.login and not data.startswith(ON_NODE)):
        return []
    for path in (each.removeprefix(ON_NODE) for each in (data, *options.labels)):
        test = f'path=$0; {_EXPAND}; [ -e "$path" ] || [ -d "$path-sz" ]'
        if login.connection.run(["sh", "-c", test, path]).status:
            detail, fix = f"the login node has no {path}", "give a path that the nodes have"
            is_certain = options.uses_login_environment
            return [Finding("data", "failure" if is_certain else "warning", detail, fix)]
    return []
