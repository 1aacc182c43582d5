"""Writes the batch script. It works in the folder that it is submitted from."""

import re
import shlex

from imagenet18.formats.job import CACHE_LINK, CORES_VARIABLE, RESTART_STATUS, TIME_LIMIT_FILE
from imagenet18.plan.plan import Plan
from imagenet18.providers.deploy import wheelhouse_path
from imagenet18.providers.scheduler import batch_job
from imagenet18.providers.slurm.options import Flags, SlurmOptions, sbatch_flags, srun_flags

_START_SECONDS = 1800  # srun starts all nodes at once, but each may first import a container
_VARIABLES = {"time": ["TIMELIMIT"], "requeue": ["REQUEUE", "NO_REQUEUE"]}
_AGENT = (
    'cd "$0" && exec "$1" -m imagenet18.agent.batch '
    '"$SLURM_NODEID" "$SLURMD_NODENAME" "$SLURMD_NODENAME" "$2"'
)
# After SIGTERM the shell must live on, to see whether the job should be requeued.
_TRAPS = """trap 'touch "$folder/{notice}"' USR2; trap : TERM"""
_SCRIPT = """\
#!/bin/bash -l
{directives}

{traps}
folder=$PWD
rm -f {notice}
echo "$SLURM_JOB_ID" >>{name}.starts
{setup}
cd "$folder" || exit
export {cores}=${{SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}
port=$((20000 + SLURM_JOB_ID % 5000 * 2))

# One agent a node. Each runs this job with its own rank, and node 0's address.
{srun} \\
  {agent} \\
  "$folder" {python} "$port" <<'END_OF_JOB' &
{job}END_OF_JOB
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$(($? & 255)) # bash gives -1 if a signal came just as srun ended
trap '' TERM # Slurm signals every process, and must not end those below

# The agents ask for a restart with status {restart}. Over 128, they were killed.
((status == {restart} || status > 128)) || exit "$status"
(($(wc -l <{name}.starts) <= {max_restarts})) || exit "$status"
job=$(squeue -h -t all -j "$SLURM_JOB_ID" -O State,Reason,PreemptTime,Requeue)
read -r state reason preempted requeue <<<"$job"
[[ $state == RUNNING || $reason =~ TimeLimit|NodeDown || $preempted == [0-9]* ]] || exit "$status"
scontrol requeue "$SLURM_JOB_ID" && exit "$status"
[[ $state != RUNNING && $requeue == 1 ]] && exit "$status" # Slurm has requeued it already
# This site forbids requeueing.
{clean}
sbatch --parsable "$0" >>{name}.ids
exit "$status"
"""


def file_name(first_attempt: int, suffix: str = "") -> str:
    return f"job-{first_attempt}{suffix}"


def batch_script(plan: Plan, options: SlurmOptions) -> str:
    flags, wheels = sbatch_flags(plan, options), wheelhouse_path(options.wheelhouse, CACHE_LINK)
    job = batch_job(plan, CACHE_LINK, _START_SECONDS, shared_folder=".", wheels=wheels)
    srun = [_spelled(name, value) for name, value in srun_flags(flags, options).items()]
    traps = _TRAPS.format(notice=(notice := f"{plan.workload.logdir}/{TIME_LIMIT_FILE}"))
    setup = _setup_lines(options)
    return _SCRIPT.format(
        traps=traps,
        directives="\n".join(f"#SBATCH {_spelled(n, _quoted(v))}" for n, v in flags.items()),
        notice=notice,
        name=file_name(plan.attempt),
        setup=setup and f"{setup}\nset +eu; {traps} # whatever those lines have changed",
        cores=CORES_VARIABLE,
        srun=shlex.join(["srun", *srun]),
        agent=" ".join(filter(None, [options.prefix, shlex.join(["sh", "-c", _AGENT])])),
        python=shlex.quote(plan.fleet.nodes[0].python),
        job=job.encode().decode(),
        restart=RESTART_STATUS,
        max_restarts=options.max_restarts,
        clean=clean_environment(flags),
    )


def in_job_environment(options: SlurmOptions, argv: list[str]) -> list[str]:
    """Wraps a command for the login node, so that it has the job's modules and container."""
    command = f'{options.prefix or ""} "$@"'
    lines = ["folder=$PWD", _setup_lines(options), 'cd "$folder" || exit', command]
    return ["bash", "-lc", "\n".join(lines), "bash", *argv]


def _setup_lines(options: SlurmOptions) -> str:
    """Returns `--setup` as shell lines. One that fails ends the job, and is named."""
    return "\n".join(
        f"{{ {line}\n}} || {{ echo {shlex.quote(f'--setup failed: {line}')} >&2; exit 1; }}"
        for line in options.setup
        if line.strip()
    )


def clean_environment(flags: Flags) -> str:
    """Returns shell lines that unset an enclosing job's variables, and any that beat `flags`."""
    names = [n for flag in flags for n in _VARIABLES.get(flag, [flag.upper().replace("-", "_")])]
    patterns = "|".join(
        ["SLURM_*", "SRUN_*", "SQUEUE_*", "SCANCEL_*", *(f"SBATCH_{n}" for n in names)]
    )
    return (
        "for name in $(compgen -e); do\n"
        "  case $name in SLURM_CONF*|SLURM_CLUSTERS|SLURM_JWT) ;;\n"
        f'  {patterns}) unset "$name" ;; esac\n'
        "done"
    )


def _spelled(name: str, value: str | None) -> str:
    return f"--{name}" if value is None else f"--{name}={value}"


def _quoted(value: str | None) -> str | None:
    """Quotes for sbatch's own parser, which knows double quotes and backslashes."""
    if value is None or re.fullmatch(r"[\w%@:,./=+-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
