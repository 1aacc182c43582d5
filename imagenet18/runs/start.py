"""From a plan to agents that need nothing more from this computer. One path for every provider."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from imagenet18 import bundle
from imagenet18.errors import Error, UsageError
from imagenet18.formats import locks
from imagenet18.formats.job import STOP_REQUEST, Job
from imagenet18.formats.record import Machine, Record
from imagenet18.plan.commands import DEFAULT_PORT, master_address, node_commands
from imagenet18.plan.plan import SCHEDULE_FILE, Plan, base_name, schedule_text
from imagenet18.remote.node import in_parallel
from imagenet18.runs import registry
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.runs.tools import call_tool

_SURVEY_SECONDS = 1800  # listing a million files on a cold network disk
_PORT_TRIES = 10


def start(plan: Plan, tell: Callable[[str], None]) -> Run:
    """On any error or interruption, training never starts and the machines are given back."""
    run, lock = _claim(plan)
    try:
        run.save(nodes=run.provider.acquire(plan, run.record, run.folder), state="preparing")
        tell("Uploading the code")
        _upload(run, plan)
        tell("Checking the nodes and the data")
        plan = _survey(run, plan)
        tell("Starting the agents")
        _start_agents(run, plan)
        run.save(state="running")
    except BaseException as error:
        _roll_back(run, error)
        raise
    finally:
        os.close(lock)
    return run


def _claim(plan: Plan) -> tuple[Run, int]:
    base = base_name(plan.options.name, plan.fleet.machines)
    with registry.claiming():
        for other in registry.all_runs()[0]:
            same = base_name(other.record.options["name"], other.record.machines) == base
            if same and not observe(other).final:
                raise UsageError(
                    f"{other.name} is still live", "give another --name, or `imagenet18 stop` it"
                )
        if registry.folder_of(plan.run).exists():
            raise UsageError(f"another launch has just taken {plan.run}", "launch again")
        record = Record(
            run=plan.run,
            id=secrets.token_hex(6),
            provider=plan.options.provider,
            created=time.time(),
            state="provisioning",
            machines=plan.fleet.machines,
            gpus_per_machine=plan.fleet.gpus_per_machine,
            data=plan.fleet.data,
            epochs=len(plan.epochs),
            options=asdict(plan.options),
            schedule=plan.schedule.written,
            trainer_flags=plan.trainer_argv[1:],
        )
        run = Run(registry.folder_of(plan.run), record)
        lock = locks.hold(run.launch_lock)
        run.save()
    return run, lock


def _upload(run: Run, plan: Plan) -> None:
    archive = bundle.archive()

    def upload(machine: Machine) -> None:
        node = run.node(machine)
        unpack = ["sh", "-c", 'mkdir -p "$1" && tar -xzmf - -C "$1"', "sh", machine.folder]
        if (result := node.run(unpack, stdin=archive)).status:
            raise Error(f"cannot unpack the code on node {machine.rank}: {result.complaint}")
        if plan.settings.schedule == SCHEDULE_FILE:
            node.files(machine.folder).write(SCHEDULE_FILE, schedule_text(plan.schedule).encode())

    in_parallel(upload, run.record.nodes)


def _survey(run: Run, plan: Plan) -> Plan:
    """The plan, with what the nodes have said about themselves."""

    def survey(machine: Machine) -> bool:
        arguments = {"argv": plan.trainer_argv, "world": plan.fleet.world, "node": machine.rank}
        place = run.node(machine), machine.python, machine.folder
        return bool(call_tool(*place, "survey", arguments, _SURVEY_SECONDS)["has_launch_module"])

    # Nodes that share a host have the same answer, so its first speaks for all.
    spokesmen = {machine.host: machine for machine in reversed(run.record.nodes)}
    answers = dict(zip(spokesmen, in_parallel(survey, spokesmen.values()), strict=True))
    nodes = tuple(
        replace(facts, has_launch_module=answers[machine.host])
        for facts, machine in zip(plan.fleet.nodes, run.record.nodes, strict=True)
    )
    return replace(plan, fleet=replace(plan.fleet, nodes=nodes))


def _start_agents(run: Run, plan: Plan) -> None:
    """Node 0 goes first and settles the port. None trains until all have met."""
    token, port = secrets.token_hex(16), DEFAULT_PORT

    def start_agent(machine: Machine) -> int | None:
        """Returns a port to try if this one is taken."""
        job = Job(
            run_id=run.record.id,
            node=machine.rank,
            machines=plan.fleet.machines,
            script=commands[machine.rank].script(machine.folder),
            results=machine.results,
            master_addr=master_address(plan),
            master_port=port,
            token=token,
        )
        result = run.call_agent(machine, "start", job.encode())
        answer = {} if result.status else json.loads(result.stdout.splitlines()[-1])
        if "refused" in answer:
            raise UsageError(answer["refused"], "give another --logdir")
        if not any(answer.values()):
            raise Error(f"the agent did not start on node {machine.rank}: {result.complaint}")
        return int(answer["free_port"]) if "free_port" in answer else None

    first, *others = run.record.nodes
    for _ in range(_PORT_TRIES):
        commands = node_commands(plan, port)
        if (free_port := start_agent(first)) is None:
            in_parallel(start_agent, others)
            return
        port = free_port
    raise Error("node 0 has no free port for the rendezvous")


def _roll_back(run: Run, error: BaseException) -> None:
    def withdraw(machine: Machine) -> None:
        with suppress(Error, OSError):
            run.node(machine).files(machine.results).write(STOP_REQUEST, b"")

    if not isinstance(error, UsageError):  # which is raised only while no agent runs
        in_parallel(withdraw, run.record.nodes)
    run.provider.release(run.record)
    if isinstance(error, UsageError):
        shutil.rmtree(run.folder)
    elif isinstance(error, Exception):
        run.save(state="failed", error=str(error), ended=time.time())
    else:
        run.save(state="stopped", ended=time.time())
