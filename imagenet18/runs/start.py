"""Records a new attempt and submits its job, or rolls it back."""

import secrets
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace

from imagenet18.debug import ignoring, run_folder
from imagenet18.errors import Error, StoppedError, UsageError
from imagenet18.formats import locks
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import CODE_FILE, INITIAL_WEIGHTS, stop_name
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State
from imagenet18.formats.transitions import Ended, Replaced, is_stale
from imagenet18.paths import home, runs_folder
from imagenet18.plan.options import seconds_in
from imagenet18.plan.plan import Plan, record_fields
from imagenet18.plan.script_options import read_secrets
from imagenet18.providers.base import Cloud, Launch, Log, Provider
from imagenet18.runs import registry, watchdog
from imagenet18.runs.observe import observe_afresh
from imagenet18.runs.registry import kept_run
from imagenet18.runs.run import Run
from imagenet18.runs.stop import release
from imagenet18.store.folder import FolderStore
from imagenet18.text import amount, command, local_time


def new_run(provider: Provider, plan: Plan) -> Run:
    """Returns a run with no attempt. It has no folder until `start` claims one."""
    blank = RunRecord.blank(plan.run, plan.options.provider, time.time(), "")
    data = plan.workload.data.path if plan.workload.data else ""
    record = replace(
        blank, id=secrets.token_hex(6), state=State.PROVISIONING, attempts=[], data=data
    )
    run = Run(runs_folder() / plan.run, record)
    run.provider = provider
    return run


def start(run: Run, plan: Plan, log: Log, restart: int = 0) -> None:
    """Submits the plan's job. If that fails, nothing is left but what `--keep` asks for."""
    secret_values = read_secrets(plan.options.secret)
    kept_by = kept_run(plan.options)
    key = _master_key() if plan.signs_compile_cache else b""
    previous = _claim(run, plan, restart)
    launch = Launch(plan, secret_values, secrets.token_hex(16), previous, kept_by, key)
    waits = plan.fleet.billing and plan.fleet.billing.wait_seconds
    try:
        with watchdog.watching(run) if waits else nullcontext():
            _submit(run, launch, log)
    finally:
        locks.release(run.launch_lock)


def _submit(run: Run, launch: Launch, log: Log) -> None:
    plan = launch.plan
    try:
        code, store = plan.workload.code, run.artifact_store
        if code and store and not store.has(CODE_FILE):
            store.write(CODE_FILE, code.archive)
        weights = plan.workload.weights
        if weights and plan.attempt == 1:
            FolderStore(run.folder).put(weights.path, INITIAL_WEIGHTS)
        if weights and store and not store.has(INITIAL_WEIGHTS):  # before anything is rented
            log(f"Uploading the weights, {amount((run.folder / INITIAL_WEIGHTS).stat().st_size)}")
            store.put(run.folder / INITIAL_WEIGHTS, INITIAL_WEIGHTS)
        run.publish()
        run.provider.submit(launch, run, log)
    except BaseException as error:
        if run.record.state != State.RUNNING:
            with _signals_deferred():
                _roll_back(run, error, log)
        raise
    if (run.folder / stop_name(plan.attempt)).exists():  # from a host that could not signal us
        run.provider.cancel(run, not run.record.final, log)


def _claim(run: Run, plan: Plan, restart: int) -> RunRecord | None:
    """Saves the new attempt, unless another command has just begun one. Returns the old record."""
    if plan.attempt == 1:
        refuse_live_namesake(plan)
    with registry.claiming():
        if plan.attempt > 1:
            run.reload()
            run.sync()
        if is_stale(plan.attempt - 1, run.record):
            raise UsageError(f"another command has just resumed {run.name}")
        if plan.attempt == 1 and run.folder.exists():
            raise UsageError(f"another launch has just taken {plan.run}", "launch again")
        if locks.holder(run.down_lock):  # it would remove the new attempt's folder too
            raise UsageError(f"`down` is still removing {run.name}", "try again once it is done")
        previous, record = run.record, _next_attempt(run.record, plan, restart, time.time())
        if handle := run.provider.claim(plan, previous):
            options = record.options | {"region": handle.region}
            record = replace(record, handle=asdict(handle), options=options)
        locks.hold(run.launch_lock)
        run_folder.set(run.folder)
        if code := plan.workload.code:
            atomic_write(run.folder / CODE_FILE, code.archive)
        run.apply(Replaced(record), required=True)
    return previous if previous.attempts else None


def _next_attempt(record: RunRecord, plan: Plan, restart: int, now: float) -> RunRecord:
    fleet = plan.fleet
    # Machines that were kept are now ended, or paid for by the new attempt.
    earlier = [
        replace(each, paid_until=min(now, each.paid_until or now)) for each in record.attempts
    ]
    hourly = fleet.billing.hourly_usd if fleet.billing else None
    deadline = now + plan.budget.seconds if plan.budget and not plan.budget.per_job else None
    return replace(
        record,
        state=State.PROVISIONING,
        updated=now,
        attempts=[*earlier, Attempt(now, fleet.machines, hourly, deadline, restart=restart)],
        first_attempt=plan.attempt,
        options=plan.options.stored(),
        code=plan.workload.code.sha256 if plan.workload.code else None,
        **record_fields(plan),
        node_states=["requested"] * fleet.machines,
        unsaved=[],
        missed=[],
        released=False,
        removed=False,
    )


def refuse_live_namesake(plan: Plan) -> None:
    base = f"{plan.options.name}-{plan.fleet.machines}"
    for other in registry.all_runs()[0]:
        if base in (other.name, other.name.rpartition(".")[0]):
            other.sync()
            if not observe_afresh(other).final:
                fix = "give another --name, or `imagenet18 stop` it"
                raise UsageError(f"{other.name} is still live", fix)


def _roll_back(run: Run, error: BaseException, log: Log) -> None:
    record, bad_input = run.record, isinstance(error, UsageError)
    state, cause = State.FAILED, str(error)
    if not isinstance(error, Exception):
        state, cause = State.STOPPED, "its start was interrupted"
    elif isinstance(error, StoppedError):
        state = State.STOPPED
    elif record.state != State.PREPARING and record.attempt > 1 and not bad_input:
        # No capacity, say. Trying again unasked costs nothing, unless machines had been rented.
        has_rented = record.attempts[-1].instance_type and record.attempts[-1].machines
        state = State.FAILED if has_rented else State.LOST
    run.apply(Ended(state, time.time(), cause, non_retryable=bad_input))
    if state == State.FAILED and record.state == State.PREPARING and _keep_machines(run, log):
        return
    try:
        with ignoring(Error):  # `release` says so, if anything that costs money is left
            run.provider.cancel(run, False, log)
        release(run, log)
    except Error as trouble:
        log(f"Error: {trouble}")
    # Bad input that cost nothing leaves no trace. It is found only while no agent runs.
    if bad_input and record.attempt == 1 and not run.handle.output:
        with ignoring(Error):
            run.provider.remove(run)
        shutil.rmtree(run.folder, ignore_errors=True)


def _keep_machines(run: Run, log: Log) -> bool:
    """Keeps a fleet whose set-up failed for a second try, if `--keep` was given."""
    provider, seconds = run.provider, seconds_in(run.options.keep)
    with ignoring(Error):
        if seconds and isinstance(provider, Cloud) and provider.hold(run, seconds):
            until = local_time(run.record.kept_until(time.time()) or time.time())
            log(f"The machines are kept, and billed, until {until}.")
            log(f"  Try again:       {command('launch --on', run.name)} ...")
            log(f"  Give them back:  {command('down', run.name)}")
            return True
    return False


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ignores Ctrl-C and its kind for 15 s, so that a second one leaves no machines behind."""
    began = time.monotonic()

    def interrupt_if_late(*_: object) -> None:
        if time.monotonic() - began > 15:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, interrupt_if_late) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _master_key() -> bytes:
    """Returns this computer's secret for signing compile caches, or none if it cannot be saved."""
    path = home() / "compile-cache.key"
    with ignoring(OSError):
        if not (path.exists() and path.stat().st_size):
            atomic_write(path, secrets.token_bytes(32), mode=0o600)
        return path.read_bytes()
    return b""
