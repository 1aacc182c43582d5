"""Hands each node its job."""

import json
import secrets

from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import Delivery, Job
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.commands import DEFAULT_PORT, master_address, node_commands
from imagenet18.plan.money import parse_duration
from imagenet18.plan.plan import Plan
from imagenet18.runs.run import Run

_PORT_TRIES = 10
_START_SECONDS = 600  # a resumed node first downloads its checkpoints


def start_agents(run: Run, plan: Plan, followed: bool) -> None:
    """Node 0 goes first and settles the port. None trains until all have met."""
    token = secrets.token_hex(16)
    port = DEFAULT_PORT
    source = plan.fleet.data_source
    from_s3 = source if source and source.startswith("s3://") else None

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
            attempt=plan.attempt,
            stall_seconds=parse_duration(plan.options.stall_timeout, "--stall-timeout"),
            followed=followed and plan.options.max_restarts > 0,
            rental=run.provider.rental(run.record),
            delivery=Delivery(from_s3, plan.fleet.data, plan.schedule.variants) if source else None,
        )
        result = run.call_agent(machine, "start", job.encode(), _START_SECONDS)
        answer = {} if result.status else json.loads(result.stdout.splitlines()[-1])
        if "refused" in answer:
            kind = Error if machine.rank else UsageError  # before node 0, nothing has started
            raise kind(answer["refused"], "give another --logdir")
        if not any(answer.values()):
            raise Error(f"the agent did not start on node {machine.rank}: {result.complaint}")
        return int(answer["free_port"]) if "free_port" in answer else None

    run.stage("starting")
    first, *others = run.record.nodes
    for _ in range(_PORT_TRIES):
        commands = node_commands(plan, port)
        if (free_port := start_agent(first)) is None:
            in_parallel(start_agent, others)
            return
        port = free_port
    raise Error("node 0 has no free port for the rendezvous")
