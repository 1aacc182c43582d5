"""From a plan to agents that need nothing more from this computer. One path for every provider."""

import secrets
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from imagenet18.errors import Error, UsageError
from imagenet18.formats import locks
from imagenet18.formats.record import Attempt, Machine, Record
from imagenet18.parallel import in_parallel
from imagenet18.plan.plan import Plan, base_name, hardware_key
from imagenet18.providers.base import Provider, Tell
from imagenet18.runs import prepare, registry, staging
from imagenet18.runs.agents import start_agents
from imagenet18.runs.handover import carry_over
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.runs.stop import release

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def new_run(provider: Provider, plan: Plan) -> Run:
    """It has no folder until `start` claims one."""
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
        options={},
        schedule={},
        trainer_flags=[],
        schedule_name=plan.schedule.name,
    )
    run = Run(registry.folder_of(plan.run), record)
    run.provider = provider
    return run


def refuse_a_live_namesake(name: str, machines: int) -> None:
    base = base_name(name, machines)
    for other in registry.all_runs()[0]:
        if other.name == base or other.name.rpartition(".")[0] == base:
            other.sync()
            if not observe(other).final:
                raise UsageError(
                    f"{other.name} is still live", "give another --name, or `imagenet18 stop` it"
                )


def start(run: Run, plan: Plan, tell: Tell, followed: bool) -> None:
    """On any error or interruption, training never starts and the machines are given back."""
    before = run.record
    _claim(run, plan)
    try:
        run.publish()
        run.save(nodes=run.provider.acquire(plan, run, tell), state="preparing")
        plan = replace(plan, fleet=run.provider.describe(plan.fleet.machines, plan.settings.device))
        _prepare_and_go(run, plan, before, tell, followed)
        run.save(state="running", node_states=[])
    except BaseException as error:
        with _undisturbed():
            _roll_back(run, error, _harmless(tell))
        raise
    finally:
        locks.let_go(run.launch_lock)


def _prepare_and_go(run: Run, plan: Plan, before: Record, tell: Tell, followed: bool) -> None:
    tell("Uploading the code and checking the nodes")
    with prepare.keeping_alive(run):
        one_per_disk = prepare.upload_code(run, plan)
        prepare.set_up(run, plan, one_per_disk)
        source = staging.local_source(plan)
        shipment = staging.Shipment(run, plan, source, one_per_disk) if source else None
        if shipment:
            shipment.send_first_phase(tell)
        plan = prepare.check_nodes(run, plan)
    if plan.attempt > 1 and not run.vault:
        carry_over(run, before)
    tell("Starting the agents")
    start_agents(run, plan, followed)
    if shipment:
        shipment.send_the_rest(tell)


def _claim(run: Run, plan: Plan) -> None:
    """Saves the new attempt, unless another command has just begun one."""
    with registry.claiming():
        if plan.attempt == 1:
            refuse_a_live_namesake(plan.options.name, plan.fleet.machines)
            if run.folder.exists():
                raise UsageError(f"another launch has just taken {plan.run}", "launch again")
        else:
            run.reload()
            run.sync()
            if run.record.attempt != plan.attempt - 1:
                raise UsageError(f"another command has just resumed {run.name}")
        now, fleet = time.time(), plan.fleet
        attempts = run.record.attempts
        if attempts:  # machines that were kept are now ended, or paid for by the new attempt
            attempts = run.amend_attempt(paid_until=min(now, attempts[-1].paid_until or now))
        deadline = now + plan.budget.seconds if plan.budget else None
        record = replace(
            run.record,
            state="provisioning",
            machines=fleet.machines,
            gpus_per_machine=fleet.gpus_per_machine,
            epochs=len(plan.epochs),
            schedule=plan.schedule.written,
            trainer_flags=plan.trainer_argv[1:],
            hardware=hardware_key(plan.options, fleet, plan.settings),
            attempts=[*attempts, Attempt(now, fleet.machines, fleet.hourly_usd, deadline)],
            node_states=["requested"] * fleet.machines,
            unsaved=[],
            fetched=False,
            released=False,
        )
        run.provider.make_storage()
        cloud = run.provider.claim(plan, record)
        locks.hold(run.launch_lock)
        run.record = record
        options = asdict(plan.options) | {"region": cloud.get("region")}
        run.read_directly.clear()
        run.note(cloud=cloud, options=options, updated=now)


def _roll_back(run: Run, error: BaseException, tell: Tell) -> None:
    def withdraw(machine: Machine) -> None:
        with suppress(Error, OSError):
            run.call_agent(machine, "kill")
            if forget:
                run.node(machine).run(["rm", "-rf", "--", machine.folder])

    # Bad input that cost nothing leaves no trace. It is found only while no agent runs.
    forget = isinstance(error, UsageError) and run.record.attempt == 1 and not run.vault
    failed = isinstance(error, Exception)
    state, cause = ("failed", str(error)) if failed else ("stopped", "its start was interrupted")
    free = run.record.state == "provisioning" and not run.record.cloud.get("instances")
    if failed and free and not isinstance(error, UsageError) and run.record.attempt > 1:
        state = "lost"  # no capacity, say: trying again unasked costs nothing
    ending = {"state": state, "error": cause, "lasting": isinstance(error, UsageError)}
    run.save(state=state, node_states=[], attempts=run.amend_attempt(ended=time.time(), **ending))
    if not run.vault:
        in_parallel(withdraw, run.record.nodes)
    try:
        release(run, tell)
    except Error as trouble:
        tell(f"Error: {trouble}")
    if forget:
        shutil.rmtree(run.folder, ignore_errors=True)


def _harmless(tell: Tell) -> Tell:
    def try_to_tell(text: str) -> None:
        with suppress(OSError):  # a closed terminal must not stop a rollback
            tell(text)

    return try_to_tell


@contextmanager
def _undisturbed() -> Iterator[None]:
    """An impatient Ctrl-C must not leave machines behind. A later one is obeyed."""
    began = time.monotonic()

    def insist(*_: object) -> None:
        if time.monotonic() - began > 15:
            raise KeyboardInterrupt

    handlers = {number: signal.signal(number, insist) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
