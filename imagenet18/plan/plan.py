"""The plan: all that a launch will do, decided before it does any, and the job made from it."""

import os
import posixpath
from dataclasses import dataclass, field, replace
from typing import Any

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.job import COMPILE_CACHE_VARIABLE, PIP_LINK, Command, Job, NodeSpec, command
from imagenet18.paths import GENERATED_DATA
from imagenet18.plan.budget import Budget, Spent, job_time_limit, make_budget
from imagenet18.plan.fleet import Fleet
from imagenet18.plan.forecast import (
    Forecast,
    Measured,
    evidence,
    forecast,
    hardware_key,
    possible_extensions,
)
from imagenet18.plan.options import Options, seconds_in
from imagenet18.plan.script_options import parse_env
from imagenet18.plan.training import Training, schedule_warnings
from imagenet18.plan.workload import Workload, script_notes
from imagenet18.recipe.catalog import PUBLISHED, Evidence
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.rings import STRIPING_ENV, nccl_rings
from imagenet18.recipe.schedule import Epoch
from imagenet18.store import is_url
from imagenet18.text import duration, plural

_MAY_MISS = (
    "The 2018 records passed the target narrowly, so a healthy run can miss it; "
    "`resume --extra-epochs 2` then trains on."
)
_NEVER_EXTENDED = (
    "--extensions does nothing here. It needs a target that ends the run, "
    "and a final decay that starts after epoch 0."
)
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Past:
    """What a plan knows of the run that it continues, and of others on the same hardware."""

    history: dict[str, Measured] = field(default_factory=dict)  # by `hardware_key`
    earlier: tuple[Attempt, ...] = ()  # of every run, oldest first
    run_id: str | None = None
    attempts: int = 0
    epochs_done: float = 0
    extensions: int = 0
    spent: Spent = field(default_factory=Spent)


@dataclass(frozen=True)
class Plan:
    run: str
    run_id: str | None  # a new run has none until it starts
    attempt: int
    options: Options
    fleet: Fleet
    workload: Workload
    training: Training | None  # None for a script
    forecast: Forecast | None
    budget: Budget | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    fallbacks: tuple["Plan", ...] = ()  # on other types of machine, in order of preference

    @property
    def choices(self) -> tuple["Plan", ...]:
        return self, *self.fallbacks

    @property
    def data_source(self) -> str | None:
        return self.workload.data.source if self.workload.data else None

    @property
    def compile_store(self) -> str | None:
        return _compile_store(self.options, self.fleet, self.workload)

    @property
    def signs_compile_cache(self) -> bool:
        """True if the cache is kept in a bucket, where others may write too."""
        return is_url(self.compile_store or "")

    @property
    def evidence(self) -> Evidence | None:
        """None for a script."""
        if not (self.training and self.workload.data):
            return None
        return evidence(self.fleet, self.training, self.workload.data.path)


def record_fields(plan: Plan) -> dict[str, Any]:
    """Returns the fields of a run's record that depend on its fleet."""
    fleet, training = plan.fleet, plan.training
    return {
        "machines": fleet.machines,
        "gpus_per_machine": fleet.gpus_per_machine,
        "epochs": len(training.epochs) if training else 0,
        "schedule": training.schedule.written if training else {},
        "schedule_name": training.schedule.name if training else "",
        "trainer_flags": plan.workload.argv[3:] if training else [],
        "hardware": hardware_key(fleet, training.settings) if training else "",
    }


def make_plan(
    run: str,
    options: Options,
    fleet: Fleet,
    workload: Workload,
    training: Training | None,
    past: Past,
) -> Plan:
    expected = None
    extensions: tuple[tuple[Epoch, ...], ...] = ()
    if training and workload.data:
        measured = past.history.get(hardware_key(fleet, training.settings), Measured())
        expected = forecast(fleet, training, workload.data.path, past.epochs_done, measured)
        extensions = possible_extensions(fleet, training, workload.data.path)
    slowest = expected.seconds_with_extensions * expected.slowest if expected else None
    if fleet.job_limit:
        budget = job_time_limit(options, fleet, slowest)
    else:
        budget = make_budget(options, fleet.billing, slowest, past.spent)
    notes = [*fleet.notes, *_price_notes(options, fleet)]
    warnings = [*fleet.warnings]
    if options.rings == "recipe" and fleet.machines > 1 and fleet.on_gpu:
        striped = "; --rings striped works on any" if training else ""
        notes.append(f"Only NCCL 2.4 and older read NCCL_RINGS{striped}.")
    store = _compile_store(options, fleet, workload) or ""
    if is_url(store):  # a bucket is billed
        notes.append(f"Up to 1 GiB of compiled kernels stays in {store}, for later runs.")
    if training and not options.data and fleet.default_data:
        notes.append(f"No --data was given, so this trains on the {fleet.default_data} data.")
    if extensions:
        notes.append(_extension_note(extensions, expected))
    elif training and not past.attempts and parse_flags(options.trainer_flags)[0].get("extensions"):
        notes.append(_NEVER_EXTENDED)
    notes += training.notes if training else script_notes(options, fleet, budget)
    if training and (options.data or fleet.default_data) not in GENERATED_DATA:
        warnings += schedule_warnings(training, fleet.train_images)
    if training and expected and not training.settings.bench:
        is_published = training.schedule.name in PUBLISHED
        if (
            is_published
            and expected.seconds_to_target
            and not (training.epochs[-1].extra or extensions)
        ):
            notes.append(_MAY_MISS)
        if training.settings.optimizer == "kfac" and expected.basis.kind != "measured":
            notes.append("The estimate is for SGD. It leaves out K-FAC's arithmetic and messages.")
        if budget:
            jobs = 1 + options.max_restarts * budget.per_job
            warnings += _budget_warnings(replace(budget, seconds=jobs * budget.seconds), expected)
    return Plan(
        run=run,
        run_id=past.run_id,
        attempt=past.attempts + 1,
        options=options,
        fleet=fleet,
        workload=workload,
        training=training,
        forecast=expected,
        budget=budget,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _compile_store(options: Options, fleet: Fleet, workload: Workload) -> str | None:
    """Returns where what the run compiles is kept. A folder given with --env is left alone."""
    is_ours = COMPILE_CACHE_VARIABLE in workload.env.keys() - parse_env(options.env).keys()
    return fleet.compile_store if is_ours else None


def _extension_note(extensions: tuple[tuple[Epoch, ...], ...], expected: Forecast | None) -> str:
    note = f"If it misses the target, it goes back to epoch {extensions[0][0].number} and decays "
    note += f"again. That adds up to {plural(sum(map(len, extensions)), 'epoch')}"
    if not expected:
        return f"{note}."
    usd = expected.usd(expected.extension_seconds)
    return f"{note}: about {duration(expected.extension_seconds)}{f', ${usd:,.2f}' if usd else ''}."


def _price_notes(options: Options, fleet: Fleet) -> list[str]:
    if options.max_cost is None or not fleet.billing or fleet.billing.ceiling_hourly_usd:
        return []
    return ["--max-cost is not applied, since the price is unknown. A launch asks for it first."]


def _budget_warnings(budget: Budget, expected: Forecast) -> list[str]:
    if (share := budget.seconds / max(1, expected.expected_seconds)) < 1:
        return [f"{budget.reason} will not reach the end: it allows {share:.0%} of the estimate."]
    if_slow = expected.expected_seconds * expected.slowest
    if budget.seconds < max(expected.seconds_with_extensions, if_slow):
        return [f"{budget.reason} will not reach the end if the run is slow or misses its target."]
    return []


def master_address(plan: Plan) -> str:
    alone = plan.fleet.machines == 1
    return plan.options.master_addr or (LOOPBACK if alone else plan.fleet.nodes[0].address)


def job_of(plan: Plan, run_id: str) -> Job:
    """Returns all of the job that is the same on every provider."""
    fleet, options, workload = plan.fleet, plan.options, plan.workload
    nodes = [NodeSpec(node.python, _node_env(plan, n)) for n, node in enumerate(fleet.nodes)]
    return Job(
        run_id=run_id,
        machines=fleet.machines,
        nodes=nodes[:1] if nodes.count(nodes[0]) == len(nodes) else nodes,
        argv=workload.argv,
        launcher="launch" if options.launcher == "launch" else "run",
        processes=fleet.gpus_per_machine,
        on_gpu=fleet.on_gpu,
        script=workload.script,
        results=workload.logdir,
        env=parse_env(options.env),
        secret_names=list(options.secret),
        has_code=bool(workload.code),
        needs_weights=bool(workload.weights),
        files={name: content.decode() for name, content in workload.files.items()},
        packages=list(workload.packages),
        pip=list(options.pip),
        master_addr=master_address(plan),
        first_attempt=plan.attempt,
        max_restarts=options.max_restarts,
        stall_seconds=None if workload.script else seconds_in(options.stall_timeout),
    )


def node_commands(plan: Plan) -> list[Command]:
    job = job_of(plan, "")
    return [command(job, rank, plan.attempt) for rank in range(job.machines)]


def _node_env(plan: Plan, rank: int) -> dict[str, str]:
    fleet, node, workload = plan.fleet, plan.fleet.nodes[rank], plan.workload
    env: dict[str, str] = {}
    if plan.options.rings != "none" and fleet.machines > 1:
        rings = nccl_rings(fleet.machines, fleet.gpus_per_machine)
        env |= {"NCCL_RINGS": rings, "NCCL_SINGLE_RING_THRESHOLD": "10"}
        env |= STRIPING_ENV if plan.training and plan.training.settings.striped else {}
    env["NCCL_DEBUG"] = "WARN"
    if name := node.interface:  # or NCCL may pick a container's bridge, and gloo the loopback
        env |= {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name}
    theirs = parse_env(plan.options.env)
    if not workload.script and fleet.on_gpu and "NCCL_DEBUG" not in theirs:
        env["IMAGENET18_NCCL_LOG"] = "1"  # the trainer may raise the level, to learn the transport
    ours = [
        "setup_scripts/loopback" if master_address(plan) == LOOPBACK and rank == 0 else "",
        workload.env.get("PYTHONPATH", ""),
        PIP_LINK if plan.options.pip else "",
        *node.env.get("PYTHONPATH", "").split(os.pathsep),
    ]
    base = ".." if workload.script else ""  # a script runs one folder down
    paths = [posixpath.join(base, path) for path in ours if path] + [theirs.get("PYTHONPATH", "")]
    env |= node.env | workload.env | theirs
    return env | ({"PYTHONPATH": os.pathsep.join(filter(None, paths))} if any(paths) else {})
